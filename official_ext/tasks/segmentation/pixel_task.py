"""The released import path of `official_ext.tasks.PixelTask`."""

from official_ext.tasks.pixels.task import PixelTask as PixelTask
