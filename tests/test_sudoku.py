"""The puzzles, against the rules."""

from itertools import permutations, product

import numpy as np
import pytest

from paceline.pipelines.sudoku import Puzzle, Sudoku, share_solved


def keeps_the_rules(grid, size):
    cells = np.array(list(grid)).reshape(size, size)
    boxes = cells.reshape(size // 2, 2, 2, size // 2).swapaxes(1, 2).reshape(size, size)
    return all(sorted(unit) == list("123456"[:size]) for unit in (*cells, *cells.T, *boxes))


def fits(question, grid):
    return all(clue in (".", digit) for clue, digit in zip(question, grid, strict=True))


@pytest.mark.parametrize("size", [4, 6])
def test_answers_keep_the_rules_and_no_held_out_solution_is_trained_on(size):
    game = Sudoku.named([f"sudoku:{size}x{size}"])
    training, held_out = game.training(2000 if size == 4 else 60, seed=0), game.held_out(30)
    for question, answer in training[:60] + held_out:
        assert keeps_the_rules(answer, size)
        assert fits(question, answer)
        assert question.count(".") >= size**2 / 2
    assert not {p.answer for p in training} & {p.answer for p in held_out}
    assert game.training(5, seed=1) == game.training(5, seed=1) != game.training(5, seed=2)


def test_a_puzzle_fits_one_of_the_288_grids():
    pairs = [a + b for a, b in product(map("".join, permutations("1234")), repeat=2)]
    bands = [pair for pair in pairs if len(set(pair[:2] + pair[4:6])) == 4]
    grids = [a + b for a, b in product(bands, repeat=2) if keeps_the_rules(a + b, 4)]
    assert len(grids) == 288
    game = Sudoku.named(["sudoku:4x4"])
    for question, answer in game.training(100, seed=0) + game.held_out(100):
        assert [grid for grid in grids if fits(question, grid)] == [answer]


def test_only_the_whole_solution_counts():
    assert share_solved([Puzzle("1.", "12")] * 4, ["12", "1", "123", "21"]) == 0.25
