"""Tells HEIC photographs from videos, which share their container, and names files that are not images."""

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_AVIF_BRANDS = (b"avif", b"avis")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MOST_BOXES = 10_000


def _brands(data: bytes) -> list[bytes]:
    """An ISO media file's main brand, its version, and the other brands that it meets."""
    end = min(int.from_bytes(data[:4], "big"), 256) if data[4:8] == b"ftyp" else 0
    return [data[at : at + 4] for at in range(8, end, 4)]


def is_heic(data: bytes) -> bool:
    return data[8:12] in _HEIC_BRANDS and data[4:8] == b"ftyp" and not set(_brands(data)) & set(_AVIF_BRANDS)


def _is_whole_movie(data: bytes) -> bool:
    """Whether an MP4 or QuickTime file has its index, and ends where its last box does."""
    at, has_index = 0, False
    for _ in range(_MOST_BOXES):
        if at + 8 > len(data):
            break
        size = int.from_bytes(data[at : at + 4], "big")
        has_index |= data[at + 4 : at + 8] == b"moov"
        at += max(8, int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size or len(data) - at)
    return has_index and at <= len(data)


def why_unreadable(data: bytes) -> str:
    """The cause and the fix, for a file that no decoder knows."""
    brands = _brands(data)
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image. Run: git lfs pull"
    if is_heic(data) or set(brands) & set(_AVIF_BRANDS):
        return f"a broken {'HEIC' if is_heic(data) else 'AVIF'} image. Replace it or remove it."
    if brands[:1] == [b"crx "]:
        return "a camera's raw file. Save it as JPEG, PNG or TIFF."
    if brands and not _is_whole_movie(data):
        return "a broken video: it is cut short or has no index. Replace it or remove it."
    if brands or data.startswith(_MATROSKA) or data[8:12] == b"AVI ":
        return "a video, not an image. Save its frames as images: ffmpeg -i VIDEO frames/%06d.jpg"
    return "not an image in a known format. Replace it or remove it."
