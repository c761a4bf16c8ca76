"""Reads a multipart form with one file, whose bytes are taken as they come."""

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from router.errors import invalid

MAX_OVERHEAD = 64 << 10  # bytes, besides the file


class Form:
    """The caller removes what it has stored from `data`. `size` is that of the whole file."""

    def __init__(self, content_type: str | None) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid("body", "it should be multipart/form-data, with `file` and `purpose`")
        self.filename: str | None = None
        self.data, self.size, self.is_whole = bytearray(), 0, False
        self.fields: dict[str, str] = {}  # only those that have come whole
        self._header, self._value, self._disposition = b"", b"", b""
        self._name, self._part, self._read = "file", self.data, 0
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise invalid("content-type", str(error)) from None

    def feed(self, chunk: bytes) -> None:
        for at in range(0, len(chunk), MAX_OVERHEAD):  # all but a part's data is slow to parse
            try:
                self._parser.write(piece := chunk[at : at + MAX_OVERHEAD])
            except FormParserError as error:
                raise invalid("body", f"it is not valid multipart/form-data: {error}") from None
            self._read += len(piece)
            if self._read - self.size > MAX_OVERHEAD:
                raise invalid("body", f"it has over {MAX_OVERHEAD >> 10} KiB besides its `file`")

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._name, self._part = name, bytearray()
        elif self.filename is not None:
            raise invalid("file", "a form may have only one")
        elif b"filename" not in options:
            raise invalid("file", "it should be a file with a name, as `curl -F file=@PATH` sends")
        else:
            name = options[b"filename"].decode(errors="replace") or "upload"
            self._part, self.filename = self.data, name.replace("\0", "\ufffd")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._part += data[start:end]
        self.size += (end - start) * (self._part is self.data)

    def _on_part_end(self) -> None:
        if self._part is not self.data:
            self.fields[self._name] = self._part.decode(errors="replace")

    def _on_end(self) -> None:
        self.is_whole = True
