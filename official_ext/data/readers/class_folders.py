"""A folder for each class."""

from official_ext import kinds
from official_ext.data.formats import classification, locations
from official_ext.data.readers.base import Reader, register
from official_ext.data.source import Source


@register("class_folders")
class ClassFolders(Reader):
    label_kinds = (kinds.Class(),)
    layouts = ("<class>/<image>", "<split>/<class>/<image>, with splits such as train and val", "a data YAML")
    priority = -9
    reads_input_paths = has_own_settings = True

    def find(self) -> str | None:
        request = self.request
        if request.location:
            found = classification.from_folder(request, request.location)
        else:
            found = classification.if_classes(request, places) if (places := locations.plain(request)) else None
        if found is None:
            return None
        self._source = found
        return f"the folders {', '.join(list(found.classes or ())[:3])}"

    def read(self) -> Source:
        return self._source
