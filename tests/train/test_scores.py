import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyfact.train.results.scores import MOST_DRAWN, score_classes, score_labels
from pyfact.train.tasks import retrieval
from pyfact.train.tasks.questions import normalized_answer

CHANCE = "the score is no better than chance"


def test_scores_of_uneven_classes():
    truth, predicted = np.array([0] * 8 + [1] * 2 + [2] * 2), np.array([0] * 8 + [0, 1] + [0, 3])
    evaluation = score_classes("abcd", truth, predicted)
    assert evaluation.scores == {"accuracy": 0.75, "balanced_accuracy": 0.5}
    assert [tuple(row.values()) for row in evaluation.details["per_class"].values()] == [
        (0.8, 1, 8),
        (1, 0.5, 2),
        (0, 0, 2),
        (0, 0, 0),
    ]
    assert evaluation.confusion.counts[2].tolist() == [1, 0, 0, 1]
    assert evaluation.warnings == ["never predicted: c", CHANCE]


def test_guessing_is_told_from_learning():
    generator = np.random.default_rng(0)
    truth = generator.choice(3, 300, p=[0.8, 0.15, 0.05])
    guesses = [score_classes("abc", truth, generator.permutation(truth)).warnings for _ in range(20)]
    assert sum(CHANCE in warnings for warnings in guesses) >= 18
    assert not score_classes("abc", truth, np.where(np.arange(300) % 3, truth, 0)).warnings


def test_the_picture_keeps_the_classes_that_are_confused():
    truth = np.arange(100)
    confusion = score_classes(list(map(str, truth)), truth, np.where(truth == 98, 99, truth)).confusion
    assert len(confusion.rows) == MOST_DRAWN and confusion.rows[-2:] == ["98", "99"]
    assert confusion.counts[-2:, -2:].tolist() == [[0, 1], [0, 1]]


def test_scores_of_several_labels():
    truth = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 0]], bool)
    probabilities = np.array([[0.9, 0.1, 0], [0.6, 0.4, 0], [0.7, 0.2, 0], [0.1, 0.3, 0]])
    evaluation = score_labels("abc", truth, probabilities)
    expected = {"mean_average_precision": ((1 + 2 / 3) / 2 + 1) / 2, "accuracy": 0.25, "balanced_accuracy": 0.625}
    assert evaluation.scores == pytest.approx(expected)
    assert evaluation.details["per_class"]["a"] == pytest.approx({"precision": 2 / 3, "recall": 1, "count": 2})
    assert evaluation.confusion.counts[0].tolist() == [1, 1, 0, 2]
    assert evaluation.warnings == ["never predicted: b", CHANCE]
    assert CHANCE not in score_labels("abc", truth.repeat(3, 0), probabilities.repeat(3, 0)).warnings
    assert score_labels("a", truth[:, :1], probabilities[:, :1]).details["per_class"] == {
        "a": evaluation.details["per_class"]["a"]
    }


@pytest.mark.parametrize(
    "answers",
    [
        ("dog", "The Dog.", "a dog"),
        ("2", "2.0", "2 . 00", "2."),
        ("-3", "- 3", "\u22123.0"),
        ("0.5", ".50", "0. 5"),
        ("1000", "1,000", "1, 000"),
        ("t shirt", "T-shirt", "t - shirt"),
    ],
)
def test_answers_that_are_the_same(answers):
    assert {normalized_answer(answer) for answer in answers} == {answers[0]}


def test_answers_that_differ():
    answers = ["3", "-3", "30", "2.5", "25", "2 5", "5", ".5", "A", "?"]
    assert len(set(map(normalized_answer, answers))) == len(answers)


def test_ranks_count_ties_against_the_answer_and_add_the_matching_score(monkeypatch):
    monkeypatch.setattr(retrieval, "CAPTIONS_AT_ONCE", 3)
    scores = torch.tensor([[9.0, 1, 1, 1, 1, 1], [5, 4, 3, 2, 1, 0], [1, 1, 1, 0, 0, 0], [5, 4.5, 3, 2, 1, 0]])
    candidates, bonus = retrieval.candidates_of(scores, torch.eye(6), 2), torch.zeros(4, 2)
    bonus[3, 1] = 0.9
    assert retrieval.ranks_of(scores, torch.eye(6), candidates, bonus, [{0}, {4, 5}, {0}, {1}]).tolist() == [1, 5, 3, 1]


def test_ranking_builds_nothing_quadratic():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    vectors = torch.randn(1000, 8)
    with Largest() as largest:
        candidates = retrieval.candidates_of(vectors, vectors, 4)
        retrieval.ranks_of(vectors, vectors, candidates, torch.zeros(1000, 4), [{0}] * 1000)
    assert largest.size == retrieval.CAPTIONS_AT_ONCE * 1000


def test_scoring_takes_memory_in_proportion_to_the_classes():
    truth = np.arange(4000)
    tracemalloc.start()
    evaluation = score_classes(list(map(str, truth)), truth, truth // 2 * 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert evaluation.scores == {"accuracy": 0.5, "balanced_accuracy": 0.5}
    assert peak < 2000 * len(truth)  # a confusion matrix would take 32,000 bytes for each
