// The part of Python's stable ABI that stoker uses. It is declared here, so that a build needs no
// Python headers and one artifact serves every Python version.
#pragma once
#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)
extern "C" {
typedef struct _object PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ssize_t);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct, PyTuple_Type, PyList_Type;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PyObject* PyList_New(ssize_t);
ssize_t PyList_Size(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
char* PyBytes_AsString(PyObject*);
char* PyByteArray_AsString(PyObject*);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
void* PyLong_AsVoidPtr(PyObject*);
long long PyLong_AsLongLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
PyObject* PyLong_FromLongLong(long long);
PyObject* PyFloat_FromDouble(double);
PyObject* PyBool_FromLong(long);
PyObject* PyUnicode_DecodeUTF8(const char*, ssize_t, const char*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_Type(PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyObject_GetItem(PyObject*, PyObject*);
ssize_t PyObject_Size(PyObject*);
int PyObject_IsTrue(PyObject*);
int PyObject_RichCompareBool(PyObject*, PyObject*, int);
int PySequence_Contains(PyObject*, PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyErr_Occurred();
void PyErr_Clear();
void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
void PyErr_Restore(PyObject*, PyObject*, PyObject*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
}
PyObject* THPVariable_Wrap(const at::TensorBase&);
#pragma GCC visibility pop

// METH_FASTCALL and Py_EQ.
constexpr int kFastCall = 0x80, kEqual = 2;

// Only its address, which the object keeps valid.
inline PyObject* type_of(PyObject* object) {
  PyObject* const type = PyObject_Type(object);
  Py_DecRef(type);
  return type;
}

// The tensor that an instance of torch.Tensor stands for. It is undefined if Python has raised.
inline at::Tensor unpack(PyObject* object) {
  static PyObject* const name = PyUnicode_InternFromString("_cdata");
  PyObject* address = PyObject_GetAttr(object, name);
  if (!address) return {};
  auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address));
  Py_DecRef(address);
  if (!tensor) return {};
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}
