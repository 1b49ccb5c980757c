"""Metropolis-Hastings sampling of rule lists (Letham et al. 2015). A step adds, removes or moves one rule.

Scoring a list needs the class weights that each of its rules matches first. For a small dataset, the bitmaps
of all rows are gathered once, and a whole chain runs in one kernel.

For a large dataset, one pass per step would be far too slow, so steps are evaluated speculatively. A step's
random numbers depend only on the chain's seed and the step's index. The proposals of many future steps can
therefore be generated from the current list, and counted in one pass. Those after the first accepted proposal
are discarded and generated again. Both methods produce identical chains.
"""

import math
from typing import NamedTuple

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.scalar_math import lgamma, log
from dasktree.learners.rules.bitmaps import (
    TILE_WORDS,
    BuildBitmaps,
    CountFirstMatches,
    GatherBitmaps,
    count_first_matches,
)
from dasktree.utils.jit import helper, kernel, signed
from dasktree.utils.random import random_uniform
from dasktree.utils.typing import Array

_MAX_GATHERED_ROWS = 2**15
_MAX_PROPOSALS_PER_PASS = 2**10  # For each chain.
_MAX_CACHED_COUNTS = 2**22
# A step draws the kind of move, the rule, the insertion index, and the acceptance threshold.
_DRAWS_PER_STEP = 4
_STAY, _REMOVE, _MOVE, _ADD = range(-1, 3)
CURRENT, BEST = range(2)
"""The indices of a chain's two lists: its current state, and the best state that it has visited."""


class Posterior(NamedTuple):
    """The candidate rules, and the parameters of the posterior distribution over lists of them."""

    rule_items: Array
    """int32 (n_rules, max_conditions). Item 0, which every row satisfies, pads the shorter rules."""
    rule_sizes: Array
    """int64 (n_rules,): each rule's number of conditions."""
    n_rules_by_size: Array
    """int64 (max_conditions + 1,)."""
    log_length_prior: Array
    """float64 (max_length + 1,): the log prior probability of each length of a list."""
    size_weights: Array
    """float64 (max_conditions + 1,): the unnormalized prior probability of each size of a rule."""
    alpha: float
    """The parameter of the symmetric Dirichlet prior on each rule's class probabilities."""
    n_weight_bits: int
    weight_unit: float
    """The sample weight that a count of 1 represents."""


class Chain(NamedTuple):
    """The state of a Markov chain. It consists of arrays, so that kernels can update it in place."""

    seed: int
    n_completed_steps: Array
    """int64 (1,)."""
    lists: Array
    """int64 (2, max_length + 1): the rule indices of the `CURRENT` and the `BEST` list."""
    lengths: Array
    """int64 (2,)."""
    log_posteriors: Array
    """float64 (2,)."""
    trace: Array
    """float64 (n_steps,): the log posterior after each step."""

    @classmethod
    def make_empty(cls, seed: int, posterior: Posterior, n_steps: int) -> Chain:
        """Create a chain that starts from the empty list."""
        return cls(
            seed,
            n_completed_steps=np.zeros(1, np.int64),
            lists=np.zeros((2, len(posterior.log_length_prior)), np.int64),
            lengths=np.zeros(2, np.int64),
            log_posteriors=np.full(2, -np.inf),
            trace=np.empty(n_steps),
        )

    @property
    def n_remaining_steps(self) -> int:
        return len(self.trace) - int(self.n_completed_steps[0])

    @property
    def best_list(self) -> Array:
        return self.lists[BEST, : self.lengths[BEST]]

    @property
    def best_log_posterior(self) -> float:
        return float(self.log_posteriors[BEST])


class _Proposals(NamedTuple):
    """The proposals of consecutive steps of one chain, all generated from its current list."""

    lists: Array
    """int64 (n_proposals, max_length + 1): rule indices."""
    lengths: Array
    """int64 (n_proposals,), or -1 where the move is impossible."""
    items: Array
    """int32 (n_proposals, max_length + 1, max_conditions): each list's rules, then the default rule."""
    log_proposal_ratios: Array
    """float64 (n_proposals,): the log probability of the reverse move minus that of the move."""
    log_priors: Array
    """float64 (n_proposals,)."""
    buffer: Array
    """int64 (max_conditions + 1,), for `_compute_log_prior`."""

    @classmethod
    def allocate(cls, posterior: Posterior, n_proposals: int) -> _Proposals:
        list_capacity, max_conditions = len(posterior.log_length_prior), posterior.rule_items.shape[1]
        return cls(
            lists=np.zeros((n_proposals, list_capacity), np.int64),
            lengths=np.empty(n_proposals, np.int64),
            items=np.zeros((n_proposals, list_capacity, max_conditions), np.int32),
            log_proposal_ratios=np.empty(n_proposals),
            log_priors=np.empty(n_proposals),
            buffer=np.empty_like(posterior.n_rules_by_size),
        )


def run_chains(
    executor: Executor, bitmaps: BuildBitmaps, posterior: Posterior, seeds: list[int], n_steps: int
) -> list[Chain]:
    """Run one chain of `n_steps` per seed. The update `bitmaps` must already have been applied."""
    chains, n_rows = [Chain.make_empty(seed, posterior, n_steps) for seed in seeds], executor.metadata.n_rows
    if n_rows > _MAX_GATHERED_ROWS:
        _run_chains_speculatively(posterior, chains, _MatchCounter(executor, bitmaps))
        return chains
    all_bitmaps = executor.run_query(GatherBitmaps(bitmaps, bitmaps.get_shape(n_rows)))
    buffer = np.empty((2, TILE_WORDS), np.int64)
    counts = np.empty((len(posterior.log_length_prior), bitmaps.n_classes), np.int64)
    for chain in chains:
        _run_chain_locally(posterior, chain, all_bitmaps, _Proposals.allocate(posterior, 1), buffer, counts)
    return chains


def _run_chains_speculatively(posterior: Posterior, chains: list[Chain], counter: _MatchCounter) -> None:
    """Advance all chains together, with at most one pass per iteration.

    A chain's number of proposals per pass adapts to its recent number of steps between acceptances.
    """
    batch_sizes = [1] * len(chains)
    while active := [index for index, chain in enumerate(chains) if chain.n_remaining_steps]:
        batches = []
        for index in active:
            chain = chains[index]
            batches.append(_Proposals.allocate(posterior, min(batch_sizes[index], chain.n_remaining_steps)))
            _propose_all(posterior, chain, batches[-1])
        for index, proposals, counts in zip(active, batches, counter.count_matches(batches), strict=True):
            n_steps = _step_until_accepted(posterior, chains[index], proposals, counts)
            if n_steps == len(counts):
                batch_sizes[index] = min(2 * n_steps, _MAX_PROPOSALS_PER_PASS)
            else:
                batch_sizes[index] = max((batch_sizes[index] + n_steps) // 3, 4)


class _MatchCounter:
    """Counts the first matches of proposed lists, with a cache.

    On a large dataset a chain rarely moves, so it proposes the same lists repeatedly.
    """

    def __init__(self, executor: Executor, bitmaps: BuildBitmaps) -> None:
        self._executor, self._bitmaps = executor, bitmaps
        self._cache: dict[bytes, Array] = {}

    def count_matches(self, batches: list[_Proposals]) -> list[Array]:
        """Return each batch's (n_proposals, max_length + 1, n_classes) counts, in at most one pass."""
        lists = np.concatenate([proposals.items for proposals in batches])
        lengths = np.concatenate([proposals.lengths for proposals in batches]) + 1  # With the default rule.
        list_shape = lists.shape[1], self._bitmaps.n_classes
        if len(self._cache) * math.prod(list_shape) > _MAX_CACHED_COUNTS:
            self._cache.clear()
        keys = [items[:length].tobytes() for items, length in zip(lists, lengths.tolist(), strict=True)]
        uncached = {key: index for index, key in enumerate(keys) if key not in self._cache}
        if uncached:
            indices, n_weight_bits = list(uncached.values()), self._bitmaps.weight_encoding.n_bits
            query = CountFirstMatches(
                lists[indices], lengths[indices], n_weight_bits, (len(indices), *list_shape)
            )
            self._cache.update(zip(uncached, self._executor.run_query(query).copy(), strict=True))
        batch_ends = np.cumsum([len(proposals.lengths) for proposals in batches])
        return np.split(np.array([self._cache[key] for key in keys]), batch_ends[:-1])


@kernel
def _run_chain_locally(
    posterior: Posterior, chain: Chain, bitmaps: Array, proposals: _Proposals, buffer: Array, counts: Array
) -> None:
    """Run `chain` to its end, updating it in place. `proposals` is workspace for one proposal.

    bitmaps : int64 (n_bitmaps, n_words), in. The bitmaps of all rows.
    buffer : int64 (2, TILE_WORDS), overwritten.
    counts : int64 (max_length + 1, n_classes), overwritten.
    """
    while chain.n_completed_steps[0] < len(chain.trace):
        _propose(posterior, chain, proposals, 0)
        counts[:] = 0
        for first_word in range(0, bitmaps.shape[1], TILE_WORDS):
            rules = proposals.items[0, : proposals.lengths[0] + 1]
            count_first_matches(bitmaps, first_word, rules, posterior.n_weight_bits, buffer, counts)
        _accept_or_reject(posterior, chain, proposals, 0, counts)


@kernel
def _propose_all(posterior: Posterior, chain: Chain, proposals: _Proposals) -> None:
    """Fill `proposals` for the chain's next steps, assuming that each earlier one is rejected."""
    for index in range(len(proposals.lengths)):
        _propose(posterior, chain, proposals, index)


@kernel
def _step_until_accepted(posterior: Posterior, chain: Chain, proposals: _Proposals, counts: Array) -> int:
    """Advance `chain` through the proposals up to the first accepted one, and return the number of steps.

    counts : int64 (n_proposals, max_length + 1, n_classes), in.
    """
    for index in range(len(proposals.lengths)):
        if _accept_or_reject(posterior, chain, proposals, index, counts[index]):
            return index + 1
    return len(proposals.lengths)


@helper
def _propose(posterior: Posterior, chain: Chain, proposals: _Proposals, index: int) -> None:
    """Write the proposal of the step that lies `index` steps ahead to that index of `proposals`.

    A move removes a rule, inserts one, or does both. The first step proposes the initial list, to score it.
    """
    step, length = chain.n_completed_steps[0] + index, chain.lengths[CURRENT]
    new_list, first_draw = proposals.lists[index], _DRAWS_PER_STEP * step
    move = signed(3 * random_uniform(chain.seed, first_draw)) if step else _STAY
    removes, inserts = move in (_REMOVE, _MOVE), move in (_MOVE, _ADD)
    rule_draw, n_rules = random_uniform(chain.seed, first_draw + 1), len(posterior.rule_sizes)
    removal_index = signed(rule_draw * length) if removes else length
    rule = chain.lists[CURRENT, removal_index] if removes else signed(rule_draw * n_rules)
    is_possible = (
        length + 1 < len(posterior.log_length_prior) if move == _ADD else length >= removes + inserts
    )

    # Copy the list. The removed rule is overwritten by its successor.
    for position in range(length):
        new_list[position - (position > removal_index)] = chain.lists[CURRENT, position]
        is_possible &= move != _ADD or chain.lists[CURRENT, position] != rule  # No rule may occur twice.
    length -= removes
    if is_possible and inserts:
        insertion_index = signed(random_uniform(chain.seed, first_draw + 2) * (length + 1))
        for position in range(length, insertion_index, -1):
            new_list[position] = new_list[position - 1]
        new_list[insertion_index], length = rule, length + 1

    proposals.lengths[index] = length if is_possible else -1
    for position in range(proposals.lengths[index] + 1):
        for condition in range(proposals.items.shape[2]):
            proposals.items[index, position, condition] = (
                posterior.rule_items[new_list[position], condition] if position < length else 0
            )
    proposals.log_proposal_ratios[index] = log(max(n_rules, 1)) * (int(inserts) - int(removes))
    proposals.log_priors[index] = (
        _compute_log_prior(posterior, new_list[:length], proposals.buffer) if is_possible else 0.0
    )


@helper
def _compute_log_prior(posterior: Posterior, rules: Array, n_unused: Array) -> float:
    """Return the log prior probability of the list `rules`. `n_unused` is overwritten.

    The prior draws the length, and then for each rule a size that still has unused rules, and one of those.
    """
    log_prior = posterior.log_length_prior[len(rules)]
    for size in range(len(n_unused)):
        n_unused[size] = posterior.n_rules_by_size[size]
    for rule in rules:
        normalizer, size = 0.0, posterior.rule_sizes[rule]
        for other_size in range(len(n_unused)):
            normalizer += posterior.size_weights[other_size] * (n_unused[other_size] > 0)
        log_prior += log(posterior.size_weights[size] / normalizer / n_unused[size])
        n_unused[size] -= 1
    return log_prior


@helper
def _compute_log_likelihood(posterior: Posterior, counts: Array) -> float:
    """Return the Dirichlet-multinomial log likelihood of the (n_rules, n_classes) first-match counts."""
    n_classes, alpha, log_likelihood = counts.shape[1], posterior.alpha, 0.0
    log_normalizer = lgamma(n_classes * alpha) - n_classes * lgamma(alpha)
    for rule in range(len(counts)):
        total = n_classes * alpha
        for label in range(n_classes):
            log_likelihood += lgamma(counts[rule, label] * posterior.weight_unit + alpha)
            total += counts[rule, label] * posterior.weight_unit
        log_likelihood += log_normalizer - lgamma(total)
    return log_likelihood


@helper
def _accept_or_reject(
    posterior: Posterior, chain: Chain, proposals: _Proposals, index: int, counts: Array
) -> bool:
    """Advance `chain` by one Metropolis-Hastings step, and return whether it accepted the proposal."""
    step, length = chain.n_completed_steps[0], proposals.lengths[index]
    log_posterior = proposals.log_priors[index] + _compute_log_likelihood(posterior, counts[: length + 1])
    log_ratio = log_posterior - chain.log_posteriors[CURRENT] + proposals.log_proposal_ratios[index]
    is_accepted = length >= 0 and log(1 - random_uniform(chain.seed, _DRAWS_PER_STEP * step + 3)) <= log_ratio
    if is_accepted:
        is_best = log_posterior > chain.log_posteriors[BEST] + 1e-9
        for state in range(2 if is_best else 1):  # CURRENT, and then BEST.
            chain.log_posteriors[state], chain.lengths[state] = log_posterior, length
            for position in range(length):
                chain.lists[state, position] = proposals.lists[index, position]
    chain.trace[step], chain.n_completed_steps[0] = chain.log_posteriors[CURRENT], step + 1
    return is_accepted
