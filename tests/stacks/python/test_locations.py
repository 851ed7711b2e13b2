"""Which register or stack slot names a frame, when several make sense."""

import pytest

from hrrd.stacks.python.locations import Locations

USUAL, SPILLED, TRUE = (5, 0), (32, 44), (48, 0)
SITE = 1000


def with_votes(true_votes):
    """Ten sites have the frame's address in place 0. At one more, a spilled pair always makes sense."""
    locations = Locations()
    for site in range(1, 11):
        for _ in range(4):
            locations.vote(site, {USUAL: False})
    for vote in range(24):
        locations.vote(SITE, {SPILLED: False} | ({TRUE: False} if vote < true_votes else {}))
    return locations


@pytest.mark.parametrize("true_votes", [24, 23, 18])
def test_a_spilled_pair_does_not_win_by_a_few_votes(true_votes):
    """As in Debian's 3.11, where the true pair misses votes while its function has not been read yet."""
    assert with_votes(true_votes).best(SITE) == TRUE


def test_a_site_can_still_keep_its_frame_in_a_place_of_its_own():
    assert with_votes(4).best(SITE) == SPILLED


def test_an_unusual_winner_is_soon_overturned_once_the_true_pair_makes_sense():
    locations = with_votes(0)
    assert locations.best(SITE) == SPILLED
    for _ in range(30):
        if locations.wants_vote(SITE):
            locations.vote(SITE, {SPILLED: False, TRUE: False})
    assert locations.best(SITE) == TRUE


@pytest.mark.parametrize(("pair", "votes"), [(USUAL, 24), (TRUE, 24), ((60, 61), 100)])
def test_a_site_stops_asking_for_votes(pair, votes):
    locations = with_votes(24)
    for _ in range(votes):
        assert locations.wants_vote(SITE + 1)
        locations.vote(SITE + 1, {pair: False})
    assert not locations.wants_vote(SITE + 1)


def test_a_spilled_pointer_with_the_true_frames_address_does_not_win_by_a_few_votes():
    """Two functions that one caller calls in turn have their frames at the same address."""
    locations = with_votes(24)
    for vote in range(24):
        locations.vote(SITE + 1, {(32, 0): False} | ({USUAL: False} if vote >= 5 else {}))
    assert locations.best(SITE + 1) == USUAL
