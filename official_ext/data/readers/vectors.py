"""Rasters with polygons from a GIS, cut into patches."""

import contextlib
import dataclasses
import functools
import itertools
import os

from official_ext import kinds
from official_ext.common.errors import UserError, import_extra
from official_ext.common.reader_registry import AUTO
from official_ext.common.settings import setting
from official_ext.data.formats import class_names, data_yaml, rasters, sidecars
from official_ext.data.formats.vectors import finding, layers, legend, painting, survey
from official_ext.data.formats.vectors.attributes import SETTING
from official_ext.data.readers.base import Reader, register
from official_ext.data.source import Problem, Source, Split

_LAYOUT = "GeoTIFFs with polygons in GeoJSON, GeoPackage or shapefiles"


@dataclasses.dataclass(frozen=True)
class Options:
    class_attribute: str = setting(AUTO, "The attribute that holds a polygon's class; `none` if each layer is a class.")
    area: str = setting(AUTO, "The file or layer of the area that was labelled, or `none`; `auto` goes by its name.")
    background: str = setting(AUTO, "The class of the pixels in no polygon; `none` leaves them unlabelled.")


@register("vectors", Options)
class Vectors(Reader):
    label_kinds = (kinds.Mask(),)
    image_types = ("raster",)
    layouts = (_LAYOUT,)
    priority = -8
    supersedes = ("geotiff",)
    has_own_settings = True

    def _has_masks(self) -> bool:
        with contextlib.suppress(UserError):
            return bool((found := rasters.find_pairs(self.request, self.request.location)) and found[0].has_masks)
        return False

    def find(self) -> str | None:
        path = data_yaml.find(self.request.location)
        self._yaml = data_yaml.read(path) if path else None
        self._root = self._yaml.root if self._yaml else self.request.location
        places = (
            os.path.abspath(os.path.join(base, os.path.expanduser(self.options.area))) for base in (self._root, "")
        )
        self._area_files = list(filter(os.path.isfile, places))[:1]
        if self._yaml:
            found = finding.in_yaml(self._yaml, self._area_files)
        else:
            found = finding.in_folder(self._root, self._area_files) if os.path.isdir(self._root) else None
        # Masks that a user has made come before their polygons.
        if not (found and found.uses) or (self.request.format == AUTO and self._has_masks()):
            return None
        self._found = found
        return found.uses[0].path

    def _survey(self) -> survey.Survey:
        columns, stored = self._yaml.columns if self._yaml else {}, (self.request.rules or {}).get(legend.RULE, {})
        named = [self.options.class_attribute, *columns.get("class", ()), *columns.get("label", ())]
        attribute = next((name for name in named if name != AUTO), stored.get("attribute", AUTO))
        area, found = next(iter(self._area_files), self.options.area), self._found
        scenes = [path for paths in found.scenes.values() for path in paths]
        parts = [part for path in dict.fromkeys(use.path for use in found.uses) for part in layers.parts_of(path)]
        settings = [
            legend.RULE,
            self._with_points,
            attribute,
            area,
            found.scenes,
            [(use.split, use.path) for use in found.uses],
        ]
        files = [*scenes, *sidecars.of(scenes).files, *parts]
        return survey.Survey(
            **self.request.remember(
                files, settings, functools.partial(survey.of, found, attribute, area, self._with_points)
            )
        )

    def _require_apart(self, seen: survey.Survey) -> None:
        """One split's objects would be the other's background."""
        for first, second in itertools.combinations(seen.placed.values(), 2):
            for scene in (scene for scene in first if second.get(scene, first[scene]) != first[scene]):
                if all(any(is_area for *_, is_area in placed[scene]) for placed in (first, second)):
                    continue
                raise UserError(
                    f"{scene}: has polygons in two splits, so each split's would be background in the other. Give"
                    f" each split its area, as in train_area.geojson, or set {SETTING}background=none."
                )

    def read(self) -> Source:
        import_extra("rasterio", "raster")
        self._with_points = not self.request.follows("points_unread")
        found, seen, options = self._found, self._survey(), self.task_options
        names = self._yaml.class_names if self._yaml else class_names.find_names(self.request, self._root)
        codes = options.class_values or (self._yaml.codes if self._yaml else ())
        names = names if codes else class_names.without_ignore(names, self.request.classes)
        chosen = legend.choose(self.request, seen, names, codes, options.ignore_label, self.options.background)
        if chosen.background and chosen.is_everywhere:
            self._require_apart(seen)
        warnings = [*(self._yaml.warnings if self._yaml else ()), *seen.warnings]
        labelled = {
            split: [(scene, seen.placed[split][scene]) for scene in scenes if scene in seen.placed[split]]
            for split, scenes in found.scenes.items()
        }
        if not labelled.get("test", True) and len(labelled) > 1:
            del labelled["test"]
            warnings.append("The test split has no polygons, so it is left out.")
        problems: dict[str, list[Problem]] = {"": list(found.problems)}
        for _, path, message in seen.problems:
            problems[""].append(Problem(path, message))
        splits = {}
        for split, scenes in labelled.items():
            paths = dict.fromkeys(each[0] for _, placed in scenes for each in placed)
            files = [*(scene for scene, _ in scenes), *(part for path in paths for part in layers.parts_of(path))]
            # The files' names count too, as they may give the classes and the areas.
            roles = [[each[1:] for each in placed] for _, placed in scenes]
            rule = {key: value for key, value in chosen.rule.items() if key != "description"}
            splits[split] = Split(tuple, files, {"polygons": rule, "classes": list(chosen.classes), "layers": roles})
        bare = {scene for scenes in found.scenes.values() for scene in scenes}
        bare -= {scene for scenes in labelled.values() for scene, _ in scenes}
        described = Source(
            _LAYOUT,
            splits,
            chosen.classes,
            chosen.class_ids,
            problems,
            warnings,
            other_files=[path for use in found.uses for path in layers.indexes_of(use.path)],
            left_out=dict.fromkeys(
                bare, "scenes that no polygon lies on; an area or an empty file of its name adds one"
            ),
            rules={legend.RULE: chosen.rule},
        )
        return rasters.from_scenes(
            self.request, options, painting.Painter(chosen, self._with_points), labelled, described
        )
