"""Text from the bytes of a file, however an editor has saved it."""

import io
import json

from numerics import ShimsError


def decoded(data: bytes) -> str:
    """UTF-8 or UTF-16, with no byte order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ShimsError(f"not UTF-8 or UTF-16 text, at byte {error.start}. Save it as UTF-8") from None
