"""What the stored formats have in common: a version, and errors that name the file and the field."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_versioned(fields: object, kind: type[T], newest: int, where: str, what: str) -> T:
    """Convert a parsed file to `kind`, unless a later pipelens wrote it."""
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > newest:
        raise ValueError(
            f"{where}: `version` is {version}, but this pipelens reads a {what} up to version {newest}: upgrade it"
        )
    return decode(fields, kind, where, what)


def decode(fields: object, kind: type[T], where: str, what: str) -> T:
    """Convert parsed fields to `kind`, with each checked for its name, type and range."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{where} is not a valid {what}: {str(error).replace('$.', '')}; correct that field") from None
