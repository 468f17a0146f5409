// The commonest lines of a trace's guards. Each step does what its line of Python does, through the
// same functions of Python's stable ABI.
#include "python.h"

namespace {

// lines.py has the same order, and the line that each stands for.
enum Kind : int32_t { kItem, kAttribute, kIsOfBound, kIsBound, kIs, kEquals, kHasLength, kHasEmpty, kLacks };

struct Step {
  // `value` is a place among the values, and so is the `result` of a read.
  int32_t kind, value, operand, result;
  // What it read at the last call. It may be gone, so this is only ever a hint for the cache.
  const void* last;
};

// After a model has run, its objects have left the cache. They are fetched this many steps ahead.
constexpr int64_t kAhead = 48;

// As in Python's own functions, -1 says that an error was raised.
int equals(PyObject* value, PyObject* expected) {
  PyObject* const type = type_of(expected);
  if (type_of(value) != type) return 0;
  if (type != &PyTuple_Type && type != &PyList_Type) return PyObject_RichCompareBool(value, expected, kEqual);
  const auto item = type == &PyTuple_Type ? PyTuple_GetItem : PyList_GetItem;
  const ssize_t size = PyObject_Size(expected);
  int same = PyObject_Size(value) == size;
  for (ssize_t at = 0; same == 1 && at < size; at++) same = equals(item(value, at), item(expected, at));
  return same;
}

int holds(Step& step, PyObject* constants, PyObject* bound, PyObject* values) {
  PyObject* const value = PyList_GetItem(values, step.value);
  const auto constant = [&] { return PyTuple_GetItem(constants, step.operand); };
  const auto keep = [&](PyObject* read) { return (step.last = read) && !PyList_SetItem(values, step.result, read) ? 1 : -1; };
  const auto negated = [](int truth) { return truth < 0 ? -1 : !truth; };
  switch (Kind(step.kind)) {
    case kItem:
      return keep(PyObject_GetItem(value, constant()));
    case kAttribute:
      return keep(PyObject_GetAttr(value, constant()));
    case kIsOfBound:
      return type_of(value) == PyList_GetItem(bound, step.operand);
    case kIsBound:
      return value == PyList_GetItem(bound, step.operand);
    case kIs:
      return value == constant();
    case kEquals:
      return equals(value, constant());
    case kHasLength: {
      const ssize_t length = PyObject_Size(value);
      return length < 0 ? -1 : length == step.operand;
    }
    case kHasEmpty: {
      PyObject* const item = PyObject_GetItem(value, constant());
      const int truth = (step.last = item) ? PyObject_IsTrue(item) : -1;
      Py_DecRef(item);
      return negated(truth);
    }
    case kLacks:
      return negated(PySequence_Contains(value, constant()));
  }
  return 0;
}

// run(first, end, steps, constants, bound, values): whether each of those steps holds.
PyObject* run(PyObject*, PyObject* const* args, ssize_t) {
  Step* const steps = reinterpret_cast<Step*>(PyByteArray_AsString(args[2]));
  const int64_t end = PyLong_AsLongLong(args[1]), count = PyObject_Size(args[2]) / sizeof(Step);
  int found = 1;
  for (int64_t at = PyLong_AsLongLong(args[0]); found == 1 && at < end; at++) {
    if (const char* ahead = static_cast<const char*>(steps[std::min(at + kAhead, count - 1)].last))
      __builtin_prefetch(ahead), __builtin_prefetch(ahead + 40);
    found = holds(steps[at], args[3], args[4], args[5]);
  }
  return found < 0 ? nullptr : PyBool_FromLong(found);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* stoker_guards() {
  static PyMethodDef method{"run", run, kFastCall, nullptr};
  return PyCFunction_NewEx(&method, nullptr, nullptr);
}
