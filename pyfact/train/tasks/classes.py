"""The classes of labelled data, and the slips in it that would spoil a score."""

import re
from collections import Counter
from collections.abc import Sequence

from ..data.examples import CLASSES, Example, Splits
from ..media.folders import natural_order
from ..media.references import media_key
from ..notes import note, some


def names_in(examples: Sequence[Example]) -> list[str]:
    return sorted(
        {name for example in examples for name in example.labels}, key=lambda name: (natural_order(name), name)
    )


def check_known(examples: Sequence[Example], classes: Sequence[str], owner: str) -> None:
    if unknown := sorted(set(names_in(examples)).difference(classes)):
        raise ValueError(f"the evaluation images have classes that {owner}: {some(unknown, 20)}")


def classes_of(data: Splits[Example], known: Sequence[str] = ()) -> list[str]:
    """Those that a head knows already keep their places."""
    # A rare label may have all its images among those that were held out by lot.
    found = names_in(data.train if data.kind == CLASSES and not data.numbered else data.all)
    classes = list(dict.fromkeys([*known, *found]))
    if len(classes) < (2 if data.kind == CLASSES else 1):
        raise ValueError(
            f"{data.source} has images of {len(classes)} class(es); give a folder with one sub-folder per class, or a "
            "table with several labels"
        )
    check_known(data.all, classes, "the training images lack")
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


def note_slips(data: Splits[Example], classes: Sequence[str]) -> None:
    spellings = Counter(map(_spelling, classes))
    if alike := [repr(name) for name in classes if spellings[_spelling(name)] > 1]:
        note(f"these are separate classes, though they look alike: {some(alike, 10)}")
    if data.kind != CLASSES:
        _check_separators(classes)
    elif listed := [repr(name) for name in classes if re.search("[;|]", name)]:
        note(f"each of these is one class, since only a column named labels holds several: {some(listed)}")
    labels = {media_key(example.media): example.label for example in data.all}
    if clashes := [example.place for example in data.all if labels[media_key(example.media)] != example.label]:
        note(f"{clashes[0]}: a later row gives this file another label; one row with a labels column gives it several")


def gaps(data: Splits[Example], classes: Sequence[str]) -> list[str]:
    """The classes of which the score says nothing, as warnings."""
    trained = set(names_in(data.train))
    warnings = []
    if untrained := sorted(set(classes) - trained):
        warnings.append(f"trained without images of {some(untrained)}, which it learns not to predict")
    if unscored := sorted(trained.difference(names_in(data.held_out))):
        warnings.append(f"not scored, for lack of held-out images: {some(unscored)}")
    return warnings
