"""A limit on all of a request that is not its body. httptools has none."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker._protocol import messages

# The address, the headers, and the marks between the chunks of a body.
MAX_FRAMING = 256 << 10


class Bounded(HttpToolsProtocol):
    _framing = 0

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        super().data_received(data)
        if self._framing > MAX_FRAMING and not self.transport.is_closing():
            cause = f"the headers, or the marks of the chunks, take more than {MAX_FRAMING} bytes"
            body = messages.to_json(messages.Refusal(cause))
            head = "HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
            self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._framing -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._framing = 0
        super().on_message_complete()
