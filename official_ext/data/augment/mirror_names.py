"""Names that say a side or a direction, and their mirror images. It serves classes and keypoints alike."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Pairs = tuple[tuple[str, str], ...]


def words_of(name: str) -> list[str]:
    """In lower case and without accents: `FrontLeft_door2` gives front, left, door and 2."""
    text = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    spaced = []
    for before, letter, after in zip(f" {text}", text, f"{text[1:]} ", strict=False):
        starts_word = letter.isupper() and (before.islower() or (before.isupper() and after.islower()))
        spaced.append(f" {letter}" if starts_word else letter)
    return re.findall(r"[^\W\d_]+|\d+", "".join(spaced).casefold())


def _pairs(text: str) -> Pairs:
    halves = (pair.split("/") for pair in text.split())
    return tuple(("".join(words_of(first)), "".join(words_of(second))) for first, second in halves)


@dataclasses.dataclass(frozen=True)
class Opposites:
    """The words that change places in one kind of mirror.

    Attributes:
        plain: Words that say a direction even where no name has the opposite.
        ambiguous: Words with other meanings too, which count only where another name has the opposite.
        abbreviations: As those, but only as words of their own: `l_eye` and `r_eye`, not `lock` and `rock`.
        unswappable: As `ambiguous`, but a mirror does not turn the one into the other.
    """

    plain: Pairs
    ambiguous: Pairs = ()
    abbreviations: Pairs = ()
    unswappable: Pairs = ()


LEFT_RIGHT = Opposites(
    plain=_pairs(
        "left/right leftward/rightward leftwards/rightwards leftmost/rightmost linke/rechte linker/rechter"
        " linkes/rechtes linken/rechten linksaf/rechtsaf gauche/droite izquierda/derecha izquierdo/derecho"
        " esquerda/direita esquerdo/direito sinistra/destra sinistro/destro vänster/höger venstre/højre venstre/høyre"
        " vasen/oikea lewy/prawy lewa/prawa lewe/prawe lewo/prawo levý/pravý vlevo/vpravo stânga/dreapta kiri/kanan"
        " левый/правый левая/правая левое/правое лево/право налево/направо влево/вправо слева/справа лівий/правий"
        " αριστερά/δεξιά يسار/يمين أيسر/أيمن שמאל/ימין 左/右 ひだり/みぎ 왼쪽/오른쪽 좌회전/우회전"
    ),
    ambiguous=_pairs(
        "links/rechts gauche/droit sol/sağ bal/jobb levá/pravá stâng/drept trái/phải sinister/dexter sinistra/dextra"
        " sinistral/dextral port/starboard nearside/offside hidari/migi zuo/you 왼/오른 좌/우"
    ),
    abbreviations=_pairs(
        "l/r lt/rt lft/rgt lft/rght lh/rh lhs/rhs li/re izq/der izq/dcha esq/dir sx/dx sin/dex g/d os/od"
        " fl/fr rl/rr bl/br tl/tr ul/ur ll/lr lf/rf lr/rr lb/rb"
    ),
    unswappable=_pairs("east/west eastern/western ost/west est/ouest este/oeste 东/西 東/西 ne/nw se/sw"),
)
UP_DOWN = Opposites(
    plain=_pairs(
        "upper/lower up/down upward/downward upwards/downwards oben/unten obere/untere oberer/unterer oberes/unteres"
        " arriba/abajo supérieur/inférieur supérieure/inférieure superior/inferior superiore/inferiore"
        " верхний/нижний верхняя/нижняя вверх/вниз"
    ),
    ambiguous=_pairs(
        "top/bottom above/below ober/unter haut/bas boven/onder cima/baixo sopra/sotto su/giù górny/dolny üst/alt"
        " верх/низ 上/下 위/아래"
    ),
    unswappable=_pairs("north/south northern/southern nord/süd norte/sur 北/南 ne/se nw/sw"),
)
# Any mirror exchanges these, and no turn does.
CLOCKWISE = Opposites(
    plain=_pairs(
        "clockwise/counterclockwise clockwise/anticlockwise uhrzeigersinn/gegenuhrzeigersinn 顺时针/逆时针"
        " 時計回り/反時計回り"
    ),
    ambiguous=_pairs("horaire/antihoraire horario/antihorario orario/antiorario"),
    abbreviations=_pairs("cw/ccw cw/acw"),
)

# Words that run together with a side, as in `turnleft`. `bright`, `upright` and `leftover` are not made of these.
_JOINED = (
    "(?:turn|keep|go|no|look|swipe|bend|curve|merge|arrow|lane|side|hand|handed|top|bottom|upper|lower|front|rear|back"
    "|eye|ear|arm|leg|foot|knee|hip|lung|kidney|wing|door|facing|only)"
)
_NOT_A_SIDE = re.compile("rightwhale|rightangle|righttriangle|rightofway|allright|copyright|leftover|leftluggage")
# Scripts that put no space between words.
_UNSPACED = re.compile("[\u3040-\u9fff]")
_MIRRORED = {"mirrored", "flipped", "unflipped", "reflected", "gespiegelt"}
_TURNED = {"horizontal", "vertical", "rotated", "upright", "upside", "upsidedown", "sideways", "inverted"}


class Mirrored(NamedTuple):
    """Indices of names: the `pairs` that a mirror exchanges, and the `lone` ones that it changes into none."""

    pairs: list[tuple[int, int]]
    lone: list[int]

    @property
    def indices(self) -> list[int]:
        return sorted([*self.lone, *(index for pair in self.pairs for index in pair)])


def _exchanged(words: list[str], pair: tuple[str, str]) -> str:
    return "".join(dict([pair, pair[::-1]]).get(word, word) for word in words)


def _opposites(words: list[str], pairs: Pairs, within_words: bool) -> Iterator[str]:
    """The names that may be this one's opposite, with their words run together."""
    joined = "".join(words)
    for pair in pairs:
        yield _exchanged(words, pair)
        for own, other in (pair, pair[::-1]) if within_words else ():
            if len(own) > 2 or not own.isascii() or own == "up":
                yield from (joined[: at.start()] + other + joined[at.end() :] for at in re.finditer(own, joined))


def _says_a_side(words: list[str], plain: Pairs) -> bool:
    sides = "|".join(word for pair in plain for word in pair)
    if _NOT_A_SIDE.search("".join(words)):
        return False
    return any(
        re.search(sides, word) if _UNSPACED.search(word) else re.fullmatch(f"{_JOINED}*(?:{sides}){_JOINED}*", word)
        for word in words
    )


def _is_one_of_a_series(words: list[str], other: list[str], everyone: list[list[str]]) -> bool:
    """Whether two abbreviations are rather letters of an alphabet, or codes: `sign_l` and `sign_r` beside `sign_a`."""
    if len(words) != len(other):
        return False
    place = next(index for index, word in enumerate(words) if word != other[index])
    if len(words[place]) > 1:
        return len(words) == 1 and words[0] not in ("cw", "ccw", "acw", "lh", "rh", "lhs", "rhs")
    rest = (words[:place], words[place + 1 :])
    return (
        sum((each[:place], each[place + 1 :]) == rest and len("".join(each[place:][:1])) == 1 for each in everyone) > 2
    )


def mirror_pairs(names: Sequence[str], opposites: Opposites = LEFT_RIGHT) -> Mirrored:
    """Pairs such as `left_eye` and `RightEye`, in any case and in common languages. No name is in two pairs."""
    words = [words_of(str(name)) for name in names]
    by_text = collections.defaultdict(list)
    for index, own in enumerate(words):
        by_text["".join(own)].append(index)
    pairs: list[tuple[int, int]] = []
    lone: set[int] = set()
    taken: set[int] = set()
    for vocabulary in (opposites.plain, opposites.ambiguous, opposites.abbreviations, opposites.unswappable):
        is_short = vocabulary is opposites.abbreviations
        for index, own in enumerate(words):
            for text in _opposites(own, vocabulary, within_words=not is_short):
                others = by_text.get(text, []) if text != "".join(own) else []
                if not others or index in taken or others[0] in taken:
                    continue
                involved = [*by_text["".join(own)], *others]
                taken.update(involved)
                is_doubtful = len(involved) > 2 or (is_short and _is_one_of_a_series(own, words[others[0]], words))
                if is_doubtful or vocabulary is opposites.unswappable:
                    lone.update(involved)
                else:
                    pairs.append((min(involved), max(involved)))
    lone.update(index for index, own in enumerate(words) if index not in taken and _says_a_side(own, opposites.plain))
    return Mirrored(sorted(pairs), sorted(lone))


def keypoint_pairs(names: Sequence[str]) -> list[tuple[int, int]] | None:
    """The keypoints that a mirror exchanges. None where some may have a side that their names do not pair."""
    found, words = mirror_pairs(names), [words_of(name) for name in names]
    free = {"".join(own): index for index, own in enumerate(words) if index not in found.indices}
    pairs = list(found.pairs)
    for text in list(free):  # As in `lwrist` and `pawl`.
        others = [f"r{text[1:]}"] * text.startswith("l") + [f"{text[:-1]}r"] * text.endswith("l")
        if text in free and (other := next((each for each in others if each in free), None)):
            pairs.append((free.pop(text), free.pop(other)))
    rest = [words[index] for index in free.values()]
    sides = {word for pair in LEFT_RIGHT.abbreviations for word in pair}
    # `ear1` and `ear2` may be left and right, unless other names show that sides are spelled out.
    stems = [tuple(word for word in own if len(word) > 1 and not word.isdecimal()) for own in rest]
    are_numbered = not pairs and len(set(stems)) < len(stems)
    return None if found.lone or are_numbered or any(sides.intersection(own) for own in rest) else sorted(pairs)


def saying_mirrored(names: Sequence[str]) -> list[int]:
    """The names that say whether the picture is mirrored."""
    return [index for index, name in enumerate(names) if _MIRRORED.intersection(words_of(str(name)))]


def saying_turned(names: Sequence[str]) -> list[int]:
    """The names that say how a thing is turned, such as `vertical_crack`."""
    return [index for index, name in enumerate(names) if _TURNED.intersection(words_of(str(name)))]
