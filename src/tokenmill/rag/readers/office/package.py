"""Opens the ZIP archive of XML parts that an office file is."""

import io
import posixpath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from tokenmill.rag.readers.contents import UnreadableFileError

MAX_UNPACKED_BYTES = 128 * 2**20


class Package:
    def __init__(self, data: bytes) -> None:
        self.archive = ZipFile(io.BytesIO(data))
        self.names = set(self.archive.namelist())
        self._room_bytes = MAX_UNPACKED_BYTES

    def check_whole(self) -> None:
        """Counts every part against the limit, before a library unpacks them."""
        self._count(sum(part.file_size for part in self.archive.infolist()))

    def xml(self, name: str) -> Element:
        """Returns a part, which is empty if it is missing."""
        if name not in self.names:
            return Element("missing")
        self._count(self.archive.getinfo(name).file_size)
        return parse_xml(self.archive.read(name))

    def links(self, name: str) -> dict[str, str]:
        """Returns the names of the parts that a part refers to, by their ids."""
        folder, file = posixpath.split(name)
        return {
            link.get("Id", ""): posixpath.normpath(posixpath.join("/", folder, link.get("Target", ""))).lstrip("/")
            for link in self.xml(f"{folder}/_rels/{file}.rels")
        }

    def _count(self, num_bytes: int) -> None:
        # Unpacking stops at the size that the archive states, so a false size cannot get past this.
        self._room_bytes -= num_bytes
        if self._room_bytes < 0:
            raise UnreadableFileError(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Split it.")


def parse_xml(data: bytes) -> Element:
    """Drops the namespaces, which differ between the standard's strict and transitional forms."""
    root = ElementTree.fromstring(data)
    local_names = _LocalNames()
    for element in root.iter():
        element.tag = local_names[element.tag]
        if element.keys():
            element.attrib = {local_names[name]: value for name, value in element.items()}
    return root


class _LocalNames(dict[str, str]):
    """Keeps one copy of each name, where millions of elements would each have their own."""

    def __missing__(self, name: str) -> str:
        return self.setdefault(name, name.rpartition("}")[2])


def value_of(parent: Element | None, path: str, default: str = "") -> str:
    """Returns the `val` of a descendant, which is how these formats state most properties."""
    element = None if parent is None else parent.find(path)
    return default if element is None else element.get("val", "true")


def is_on(value: str | None) -> bool:
    return value in ("true", "1", "on")
