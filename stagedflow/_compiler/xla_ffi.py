"""The parts of XLA's C interface for foreign functions that kernels use. A test compares them with its header."""

import ctypes

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
OFFSETS = {
    "CallFrame": {"extension_start": 8, "api": 16, "ctx": 24, "args": 40, "rets": 80, "attrs": 120},
    "Args": {"size": 16, "args": 32},
    "Rets": {"size": 16, "rets": 32},
    "Attrs": {"attrs": 40},
    "Buffer": {"data": 24},
    "Metadata_Extension": {"metadata": 24},
    "Metadata": {"api_version": 8, "state_type_id": 40},
    "Api_Version": {"major_version": 16, "minor_version": 20},
    "Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_Stream_Get": 80,
        "XLA_FFI_State_Set": 104,
        "XLA_FFI_State_Get": 112,
        "XLA_FFI_ThreadPool_Schedule": 136,
    },
}
VERSION = (0, 3)
INSTANTIATE_STAGE = 0
FAILED_PRECONDITION = 9


def get_offset(*path: str) -> int:
    """Return the offset of a field such as `"Api.x"`, or of a nested field."""
    return sum(OFFSETS[structure][field] for structure, field in (name.split(".") for name in path))


def read_word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def pack_words(*values: int) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(values))(*values)


def call_api(frame: int, function: str, *fields: int) -> tuple[int | None, list[int]]:
    """Return the error of an API function, and its `fields` afterwards. They follow a size and a null pointer."""
    address = read_word(read_word(frame + get_offset("CallFrame.api")) + get_offset(f"Api.XLA_FFI_{function}"))
    request = pack_words(16 + 8 * len(fields), 0, *fields)
    return Handler(address)(request), request[2:]


def create_error(frame: int, message: str) -> int | None:
    text = ctypes.create_string_buffer(message.encode())
    return call_api(frame, "Error_Create", ctypes.addressof(text), FAILED_PRECONDITION)[0]


def answer_metadata_query(frame: int) -> bool:
    """Return whether XLA only asks for the version of a handler that has no state."""
    if extension := read_word(frame + get_offset("CallFrame.extension_start")):
        metadata = read_word(extension + get_offset("Metadata_Extension.metadata"))
        for field, number in zip(("major_version", "minor_version"), VERSION, strict=True):
            ctypes.c_int32.from_address(
                metadata + get_offset("Metadata.api_version", f"Api_Version.{field}")
            ).value = number
    return bool(extension)


def get_only_attribute(frame: int) -> bytes:
    span = read_word(read_word(frame + get_offset("CallFrame.attrs", "Attrs.attrs")))
    return ctypes.string_at(read_word(span), read_word(span + 8))


def get_buffer_addresses(frame: int) -> list[int]:
    """Return those of the operands, and then those of the results."""
    addresses = []
    for field, structure in (("args", "Args"), ("rets", "Rets")):
        count, buffers = (
            read_word(frame + get_offset(f"CallFrame.{field}", f"{structure}.{x}")) for x in ("size", field)
        )
        addresses += [read_word(read_word(buffers + 8 * i) + get_offset("Buffer.data")) for i in range(count)]
    return addresses


def get_stream(frame: int) -> int:
    error, (_, stream) = call_api(frame, "Stream_Get", read_word(frame + get_offset("CallFrame.ctx")), 0)
    if error:
        raise RuntimeError("XLA has no stream for the call")
    return stream
