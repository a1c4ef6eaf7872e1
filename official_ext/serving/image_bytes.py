"""The `image_bytes` signature: encoded images, decoded and turned upright in TensorFlow ops alone.

It repeats `data/images/pixel_rule.py` and `transparency.py`, and tests hold the two equal.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from official_ext.data.images.decoding import TURNS
from official_ext.data.images.pixel_rule import EIGHT_BIT, LEAST_SPAN, RANGE_KEY, PixelRule
from official_ext.data.images.transparency import GREY, LEAST_SHARE, TOLERANCE
from official_ext.serving.formats import INPUT

_TOP = 65535.0


_JPEG, _PNG, _WEBP, _BMP, _GIF = b"\xff\xd8", b"\x89PNG", b"RIFF", b"BM", b"GIF8"
_EXIF_HEADER = b"Exif\x00\x00"
_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES = 12
_START_OF_SCAN = b"\xff\xda"
_MOST_BLOCKS = 100_000


def to_8_bits(values: tf.Tensor, rule: PixelRule) -> tf.Tensor:
    """From uint16."""
    levels, (low, high) = tf.cast(values, tf.float32), rule.value_range or (0.0, _TOP)
    checks = []
    if not rule.value_range:
        span = tf.reduce_max(levels) - tf.reduce_min(levels)
        message = f"This 16-bit image would lose its contrast. Send 8 bits, or export with {RANGE_KEY}."
        checks.append(tf.Assert(tf.equal(span, 0) | (span >= _TOP * LEAST_SPAN), [message]))
    with tf.control_dependencies(checks):
        return tf.cast(tf.round(tf.clip_by_value((levels - low) * (255 / (high - low)), 0, 255)), tf.uint8)


def _share_near(colors: tf.Tensor, color: Any) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(tf.reduce_max(tf.abs(colors - color), axis=1) <= TOLERANCE, tf.float64))


def _flatten_drawing(rgba: tf.Tensor) -> tf.Tensor:
    colors, alpha = tf.cast(rgba[:, :, :3], tf.int32), tf.cast(rgba[:, :, 3], tf.int32)
    is_ground, is_clear = tf.equal(alpha, tf.reduce_min(alpha)), tf.equal(tf.reduce_min(alpha), 0)
    ground, strokes = tf.boolean_mask(colors, is_ground), tf.boolean_mask(colors, ~is_ground)
    color = tf.reduce_min(ground, axis=0)
    is_flat = tf.reduce_max(tf.reduce_max(ground, axis=0) - color) <= TOLERANCE
    share = _share_near(strokes, color)
    is_drawing = is_flat & ((share >= 1) | (is_clear & (share >= LEAST_SHARE)))
    paper = tf.where(tf.reduce_sum(color) < 3 * GREY, 255, 0)
    paper = tf.where(_share_near(strokes, paper) >= LEAST_SHARE, GREY, paper)
    weight = tf.where(is_drawing, alpha[:, :, None], 255)
    return tf.cast((colors * weight + paper * (255 - weight) + 127) // 255, tf.uint8)


def flatten(image: tf.Tensor) -> tf.Tensor:
    """From uint8 RGB or RGBA to RGB."""
    alpha = image[:, :, 3:]
    return tf.cond(tf.reduce_any(alpha != alpha[:1, :1]), lambda: _flatten_drawing(image), lambda: image[:, :, :3])


def _part(data: tf.Tensor, start: Any, length: Any) -> tf.Tensor:
    """As a Python slice: what lies past the end is left out, and is no error."""
    size = tf.strings.length(data)
    return tf.strings.substr(data, tf.clip_by_value(start, 0, size), tf.clip_by_value(length, 0, size))


def _number(data: tf.Tensor, start: Any, length: int, little_endian: Any = False) -> tf.Tensor:
    digits = tf.io.decode_raw(_part(data, start, length), tf.uint8, fixed_length=length)
    digits = tf.cast(tf.where(little_endian, digits[::-1], digits), tf.int64)
    # The cap keeps a damaged length from overflowing a position.
    return tf.cast(tf.minimum(tf.reduce_sum(digits * [256**n for n in range(length)][::-1]), 1 << 29), tf.int32)


def _starts_with(data: tf.Tensor, prefix: bytes) -> tf.Tensor:
    return tf.equal(_part(data, 0, len(prefix)), prefix)


def _exif_block(data: tf.Tensor) -> tf.Tensor:
    """Walks a JPEG's segments, or a PNG's or WebP's chunks, to the EXIF data. It is empty if there is none."""
    size = tf.strings.length(data)
    is_jpeg, is_png = _starts_with(data, _JPEG), _starts_with(data, _PNG)

    def segment(at: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        marker, length = _part(data, at, 2), _number(data, at + 2, 2)
        is_exif = tf.equal(marker, b"\xff\xe1") & tf.equal(_part(data, at + 4, 6), _EXIF_HEADER)
        after = tf.where(tf.equal(marker, b"\xff\xff"), at + 1, at + 2 + length)
        return tf.where(tf.equal(marker, _START_OF_SCAN), size, after), _part(
            data, at + 4, tf.where(is_exif, length - 2, 0)
        )

    def chunk(at: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = _number(data, tf.where(is_png, at, at + 4), 4, ~is_png)
        is_exif = tf.where(is_png, tf.equal(_part(data, at + 4, 4), b"eXIf"), tf.equal(_part(data, at, 4), b"EXIF"))
        return at + 8 + length + tf.where(is_png, 4, length % 2), _part(data, at + 8, tf.where(is_exif, length, 0))

    first = tf.where(is_jpeg, 2, tf.where(is_png, 8, tf.where(_starts_with(data, _WEBP), 12, size)))
    _, block = tf.while_loop(
        lambda at, found: (at < size) & tf.equal(found, b""),
        lambda at, _: tf.cond(is_jpeg, lambda: segment(at), lambda: chunk(at)),
        (first, tf.constant(b"")),
        maximum_iterations=_MOST_BLOCKS,
    )
    return _part(block, tf.where(_starts_with(block, _EXIF_HEADER), len(_EXIF_HEADER), 0), size)


def orientation(data: tf.Tensor) -> tf.Tensor:
    """An encoded image's EXIF orientation, 1 to 8; 1 where the tag is missing or damaged."""
    tiff = _exif_block(data)
    little = _starts_with(tiff, b"II")
    directory = _number(tiff, 4, 4, little)
    end = tf.minimum(directory + 2 + _ENTRY_BYTES * _number(tiff, directory, 2, little), tf.strings.length(tiff))
    (entry,) = tf.while_loop(
        lambda at: (at < end) & tf.not_equal(_number(tiff, at, 2, little), _ORIENTATION_TAG),
        lambda at: (at + _ENTRY_BYTES,),
        (directory + 2,),
    )
    is_long = tf.equal(_number(tiff, entry + 2, 2, little), 4)
    value = tf.where(is_long, _number(tiff, entry + 8, 4, little), _number(tiff, entry + 8, 2, little))
    return tf.where((entry < end) & (value >= 1) & (value <= len(TURNS)), value, 1)


def _replaced(data: tf.Tensor, start: Any, new: Any) -> tf.Tensor:
    rest = _part(data, start + tf.strings.length(new), tf.strings.length(data))
    return tf.strings.join([_part(data, 0, start), new, rest])


def _gif_with_alpha(data: tf.Tensor) -> tf.Tensor:
    """The first frame as RGBA. TensorFlow makes transparent pixels black, so it gets the file with none."""

    def palette_bytes(flags: tf.Tensor) -> tf.Tensor:
        return flags // 128 * 6 * 2 ** (flags % 8)

    def after(at: tf.Tensor, inside: tf.Tensor, control: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Steps over an extension's label, or over one of its blocks."""
        length, is_control = _number(data, at, 1), ~inside & tf.equal(_part(data, at, 2), b"!\xf9")
        return at + tf.where(inside, 1 + length, 2), ~inside | (length > 0), tf.where(is_control, at + 3, control)

    shared = palette_bytes(_number(data, 10, 1))
    frame, _, control = tf.while_loop(
        lambda at, inside, _: inside | tf.equal(_part(data, at, 1), b"!"),
        after,
        (13 + shared, tf.constant(False), tf.constant(0)),
        maximum_iterations=_MOST_BLOCKS,
    )

    def first_frame(file: tf.Tensor) -> tf.Tensor:
        return tf.io.decode_image(file, channels=3, expand_animations=False)

    def with_alpha() -> tf.Tensor:
        opaque, own = _replaced(data, control, b"\0"), palette_bytes(_number(data, frame + 9, 1))
        white = _part(tf.constant(b"\xff" * 768), 0, tf.where(own > 0, own, shared))
        palette = _part(_replaced(white, 3 * _number(data, control + 3, 1), b"\0\0\0"), 0, tf.strings.length(white))
        alpha = first_frame(_replaced(opaque, tf.where(own > 0, frame + 10, 13), palette))
        return tf.concat([first_frame(opaque), alpha[:, :, :1]], axis=2)

    return tf.cond((control > 0) & tf.equal(_number(data, control, 1) % 2, 1), with_alpha, lambda: first_frame(data))


def decode(data: tf.Tensor, rule: PixelRule = EIGHT_BIT) -> tf.Tensor:
    """One JPEG, PNG, GIF, BMP or WebP as upright uint8 [height, width, 3]."""

    def jpeg() -> tf.Tensor:
        # The default is a faster transform, whose pixels are not those that the model was scored on.
        return tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")

    def webp() -> tf.Tensor:
        # TensorFlow 2.20 writes past its buffer on an animation, which would end the server.
        is_animated = tf.equal(_part(data, 12, 4), b"VP8X") & tf.equal(_number(data, 20, 1) // 2 % 2, 1)
        with tf.control_dependencies([tf.Assert(~is_animated, ["An animated WebP cannot be read. Send one frame."])]):
            # Not DecodeWebP: a model that holds that op does not load in earlier releases.
            return tf.io.decode_image(tf.identity(data), expand_animations=False)

    def bmp_with_palette() -> tf.Tensor:
        # TensorFlow gives the palette's indices as grey values. Its rows are blue, green, red and a spare.
        table = _part(data, 14 + _number(data, 14, 4, True), 4 * 256)
        colors = tf.reshape(tf.io.decode_raw(table, tf.uint8, fixed_length=4 * 256), [256, 4])[:, 2::-1]
        return tf.gather(colors, tf.cast(other()[:, :, 0], tf.int32))

    def other() -> tf.Tensor:
        return tf.io.decode_image(data, channels=3, expand_animations=False)

    def with_alpha() -> tf.Tensor:
        return tf.io.decode_image(data, channels=4, expand_animations=False)

    def deep_png() -> tf.Tensor:
        values = tf.io.decode_png(data, channels=4, dtype=tf.uint16)
        alpha = tf.where(png_type >= 4, tf.cast(values[:, :, 3:], tf.int32) // 256, 255)
        return tf.concat([to_8_bits(values[:, :, :3], rule), tf.cast(alpha, tf.uint8)], axis=2)

    is_png, is_bmp, png_type = _starts_with(data, _PNG), _starts_with(data, _BMP), _number(data, 25, 1)
    bmp_bits = _number(data, 28, 2, True)
    # Only a BMP with a long header and bit fields says that its fourth byte is alpha.
    has_fields = (_number(data, 14, 4, True) >= 56) & tf.equal(_number(data, 30, 4, True), 3)
    is_alpha_bmp = is_bmp & tf.equal(bmp_bits, 32) & has_fields & tf.equal(_part(data, 69, 1), b"\xff")
    kinds = [
        (_starts_with(data, _JPEG), jpeg),
        (_starts_with(data, _WEBP), webp),
        (is_bmp & tf.equal(bmp_bits, 8), bmp_with_palette),
        (_starts_with(data, _GIF), lambda: _gif_with_alpha(data)),
    ]
    if not rule.is_format_1:
        kinds.append((is_png & tf.equal(_number(data, 24, 1), 16), deep_png))
        kinds.append(((is_png & (png_type >= 3)) | is_alpha_bmp, with_alpha))
    image = tf.ensure_shape(tf.case(kinds, other), [None, None, None])
    stored = tf.ensure_shape(image[:, :, :3] if rule.is_format_1 else flatten(image), [None, None, 3])
    turn = tf.constant([TURNS[number] for number in sorted(TURNS)])[orientation(data) - 1]
    swapped = tf.cond(turn[0], lambda: tf.transpose(stored, [1, 0, 2]), lambda: stored)
    return tf.ensure_shape(tf.reverse(swapped, tf.where(turn[1:])[:, 0]), [None, None, 3])


def _stacked(rows: tf.TensorArray, count: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Stacks one output of each image. Smaller ones are filled up, with -1 for class indices and otherwise 0."""
    if like.shape[1:].is_fully_defined():
        return tf.ensure_shape(rows.stack(), like.shape)
    places = tf.range(count)
    largest = tf.reduce_max(tf.map_fn(lambda place: tf.shape(rows.read(place)), places), axis=0)
    filler = tf.cast(-1 if like.dtype in (tf.int32, tf.int64) else 0, like.dtype)

    def padded(place: tf.Tensor) -> tf.Tensor:
        row = rows.read(place)
        return tf.pad(row, tf.stack([0 * largest, largest - tf.shape(row)], axis=1), constant_values=filler)

    return tf.ensure_shape(tf.map_fn(padded, places, fn_output_signature=like.dtype), like.shape)


def signature(serve: Any, rule: PixelRule = EIGHT_BIT) -> Callable[[tf.Tensor], dict[str, tf.Tensor]]:
    """From a batch of encoded images, of any sizes, to the outputs of the `tf.function` `serve`."""
    outputs = serve.get_concrete_function().structured_outputs

    def serve_bytes(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        count = tf.size(inputs)

        def one(place: tf.Tensor, rows: dict[str, tf.TensorArray]) -> tuple[tf.Tensor, dict[str, tf.TensorArray]]:
            served = serve(decode(inputs[place], rule)[None])
            return place + 1, {name: rows[name].write(place, served[name][0]) for name in rows}

        empty = {
            name: tf.TensorArray(like.dtype, count, clear_after_read=False, infer_shape=False)
            for name, like in outputs.items()
        }
        _, rows = tf.while_loop(lambda place, _: place < count, one, (0, empty))
        return {name: _stacked(rows[name], count, like) for name, like in outputs.items()}

    return tf.function(serve_bytes, [tf.TensorSpec([None], tf.string, INPUT)], autograph=False)
