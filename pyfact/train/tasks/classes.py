"""The classes of labelled data, and the slips in it that would spoil a score."""

import re
from collections import Counter
from collections.abc import Sequence

from ..data.examples import CLASSES, TEXT_CLASSES, Labelled, Splits, content_key, labels_of
from ..media.folders import natural_order
from ..notes import note, some

_ONE_CLASS = (CLASSES, TEXT_CLASSES)


def _are_texts(examples: Sequence[Labelled]) -> bool:
    return any(isinstance(example.content, str) for example in examples[:1])


def _noun(examples: Sequence[Labelled]) -> str:
    return "texts" if _are_texts(examples) else "images"


def names_in(examples: Sequence[Labelled]) -> list[str]:
    return sorted(
        {name for example in examples for name in labels_of(example)}, key=lambda name: (natural_order(name), name)
    )


def check_known(examples: Sequence[Labelled], classes: Sequence[str], owner: str) -> None:
    if unknown := sorted(set(names_in(examples)).difference(classes)):
        raise ValueError(f"the evaluation {_noun(examples)} have classes that {owner}: {some(unknown, 20)}")


def classes_of(data: Splits, known: Sequence[str] = ()) -> list[str]:
    """Those that a head knows already keep their places."""
    # A rare label may have all its examples among those that were held out by lot.
    found = names_in(data.train if data.kind in _ONE_CLASS and not data.numbered else data.all)
    classes = list(dict.fromkeys([*known, *found]))
    if len(classes) < (2 if data.kind in _ONE_CLASS else 1):
        folders = "" if _are_texts(data.all) else "a folder with one sub-folder per class, or "
        found_only = f"{data.source} has {_noun(data.all)} of {len(classes)} class(es)"
        raise ValueError(f"{found_only}; give {folders}a table with several labels")
    check_known(data.all, classes, f"the training {_noun(data.all)} lack")
    return classes


def _spelling(name: str) -> str:
    return re.sub(r"\.0+$", "", name.casefold())


def _check_separators(classes: Sequence[str]) -> None:
    names = set(classes)
    listed = [name for name in classes if "," in name]
    if joined := [repr(name) for name in listed if names.issuperset(map(str.strip, name.split(",")))]:
        raise ValueError(f"{some(joined)} would be one label, though each part is one too; separate labels by ; or |")
    if listed:
        note(f"labels are separated by ; or |, so each of these is one label: {some(list(map(repr, listed)))}")


def note_slips(data: Splits, classes: Sequence[str]) -> None:
    spellings = Counter(map(_spelling, classes))
    if alike := [repr(name) for name in classes if spellings[_spelling(name)] > 1]:
        note(f"these are separate classes, though they look alike: {some(alike, 10)}")
    if data.kind not in _ONE_CLASS:
        _check_separators(classes)
    elif listed := [repr(name) for name in classes if re.search("[;|]", name)]:
        note(f"each of these is one class, since only a column named labels holds several: {some(listed)}")
    labels = {content_key(example.content): example.label for example in data.all}
    if clashes := [example.place for example in data.all if labels[content_key(example.content)] != example.label]:
        it = "this text" if _are_texts(data.all) else "this file"
        note(f"{clashes[0]}: a later row gives {it} another label; one row with a labels column gives it several")


def gaps(data: Splits, classes: Sequence[str]) -> list[str]:
    """The classes of which the score says nothing, as warnings."""
    trained = set(names_in(data.train))
    warnings = []
    if untrained := sorted(set(classes) - trained):
        warnings.append(f"trained without {_noun(data.all)} of {some(untrained)}, which it learns not to predict")
    if unscored := sorted(trained.difference(names_in(data.held_out))):
        warnings.append(f"not scored, for lack of held-out {_noun(data.all)}: {some(unscored)}")
    return warnings
