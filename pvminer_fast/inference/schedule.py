"""Which tokens go into each pass, and where their keys and values are stored. Nothing here touches a tensor.

Requests under way form a forest: an instruction, its messages, and a message's samples. Each node is a sequence with
pages of its own. Samples are one leaf for as long as they agree, and each way on gets a copy of that leaf's pages.
A request is admitted only when its longest answers would fit, so none is ever put back.

With recurrent layers each node also has a state, as it stands after the node's tokens. A draft does not change that,
so those of its tokens that were right are fed once more.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from pvminer_fast.inference.drafts import Draft, Drafter
from pvminer_fast.inference.rows import Request, Row
from pvminer_kernels.paged import Segment
from pvminer_kernels.sizes import PAGE

LONGEST_DRAFT = 32
_Way = tuple[int, tuple[int, ...], bool]  # how a row goes on: its stored length, its new tokens, and if it has ended


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    start: int  # its first token's position
    pending: list[int]  # tokens that the model has yet to see
    reserved: int  # pages
    length: int = 0
    pages: list[int] = field(default_factory=list)
    children: dict["Node", None] = field(default_factory=dict)
    request: Request | None = None  # of a message
    rows: list[Row] = field(default_factory=list)  # of a leaf: they have the same answer so far
    draft: Draft | None = None
    state: int = 0  # its place in the storage, once it has tokens


class Choice(NamedTuple):
    """A row whose next tokens a pass chooses: one after its pending tokens, and one after each of the draft's."""

    node: Node
    row: Row
    draft: list[int]


class Run(NamedTuple):
    """A node's tokens in a pass, for recurrent layers."""

    first: int
    drafted: int  # the first of its draft, or else the token after its last
    before: int  # the state that it goes on from. An earlier run may have that state's last tokens.
    after: int  # where its state is stored


@dataclass
class Pass:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    levels: list[list[Segment]] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    choosing: list[int] = field(default_factory=list)  # the tokens whose logits are needed, for each choice in turn
    copies: list[tuple[int, int]] = field(default_factory=list)  # of one page to another, all at once, before the rest
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # likewise
    runs: list[Run] = field(default_factory=list)


class Budget(NamedTuple):
    tokens: int
    rows: int
    least_chance: float  # of a drafted token


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Schedule:
    """Page 0 is nobody's: padding is written there. Nor is state 0, which stays empty."""

    def __init__(self, pages: int, drafter: Drafter | None, states: int = 0) -> None:
        self._recurrent, self._free_states, self._states = bool(states), list(range(1, states)), states - 1
        self._state_copies: list[tuple[int, int]] = []
        self._free, self._unreserved, self._drafter = list(range(pages - 1, 0, -1)), pages - 1, drafter
        self._top = Node(None, 0, [], 0)
        self._instructions: dict[bytes, Node] = {}
        self._copies: list[tuple[int, int]] = []
        self.rows = 0  # that are not finished

    def admit(self, request: Request) -> bool:
        """False if there is no room for it now. It must have a row that is not finished."""
        key, rest = request.instruction.tobytes(), request.rest.tolist()
        rows = [row for row in request.rows if not row.finished]
        for other in [other for other, node in self._instructions.items() if other != key and not node.children]:
            self._remove(self._instructions.pop(other))
        # Samples share the message. Each has the prompt's last token for itself, as it needs that token's logits.
        shared, own = (rest[:-1], rest[-1:]) if len(rows) > 1 else ([], rest)
        new = 0 if key in self._instructions else len(request.instruction)
        sizes = [pages_for(size) for size in (new, len(shared), *(len(own) + row.limit for row in rows))]
        if sum(sizes) > self._unreserved or (self._recurrent and self._states < self._states_with(key, len(rows))):
            return False
        if key not in self._instructions:
            self._instructions[key] = self._add(self._top, 0, request.instruction.tolist(), sizes[0])
        message = self._add(self._instructions[key], len(request.instruction), shared, sizes[1])
        message.request = request
        for (answer, limit), group in groupby(rows, lambda row: (row.answer, row.limit)):
            alike = list(group)
            pages = len(alike) * pages_for(len(own) + limit)
            leaf = self._add(message, message.start + len(shared), [*own, *answer], pages)
            leaf.rows, leaf.draft = alike, Draft(self._drafter, rest) if self._drafter else None
        self.rows += len(rows)
        return True

    def _states_with(self, key: bytes, rows: int) -> int:
        """The most that are needed with so many more rows: one for each row, shared message and instruction."""
        shared = sum(bool(node.reserved) for parent in self._instructions.values() for node in parent.children)
        return self.rows + rows + shared + (rows > 1) + len(self._instructions.keys() | {key})

    def _add(self, parent: Node, start: int, tokens: list[int], pages: int) -> Node:
        self._unreserved -= pages
        parent.children[node := Node(parent, start, tokens, pages)] = None
        return node

    def _remove(self, node: Node) -> None:
        assert node.parent
        del node.parent.children[node]
        self._free += node.pages
        self._free_states += [node.state] if node.state else []
        self._unreserved += node.reserved

    def next_pass(self, budget: Budget) -> Pass:
        """The oldest requests go first. A row that waits for an earlier pass has nothing pending."""
        built = Pass(copies=self._copies, state_copies=self._state_copies)
        self._copies, self._state_copies = [], []
        self._visit(self._top, 0, built, budget)
        return built

    def _visit(self, node: Node, level: int, built: Pass, budget: Budget) -> None:
        if node.pending:
            self._feed(node, level, built, budget)
        first = len(built.tokens)
        for child in () if node.pending else node.children:
            if len(built.tokens) == budget.tokens or len(built.choices) >= budget.rows:
                break
            self._visit(child, level + bool(node.length), built, budget)
        if node.length and len(built.tokens) > first:
            _attend(built, level, node, first)

    def _feed(self, node: Node, level: int, built: Pass, budget: Budget) -> None:
        first, row = len(built.tokens), node.rows[0] if node.rows else None
        room = budget.tokens - first
        tokens, node.pending = node.pending[:room], node.pending[room:]
        if self._recurrent:
            before, node.state = _last_state(node), node.state or self._free_states.pop()
            built.runs.append(Run(first, first + len(tokens), before, node.state))
        if row and not node.pending:
            most = min(room - len(tokens), row.limit - len(row.answer) - 1, LONGEST_DRAFT)
            draft = node.draft.propose(row.answer, most, budget.least_chance) if node.draft else []
            draft = draft[: row.matcher.validate_tokens(draft)] if row.matcher and draft else draft
            built.choices += [Choice(node, own, draft) for own in node.rows]
            built.choosing += [*range(first + len(tokens) - 1, first + len(tokens) + len(draft))] * len(node.rows)
            tokens += draft
        places, pages = range(node.length, node.length + len(tokens)), node.pages
        pages += (self._free.pop() for _ in range(pages_for(places.stop) - len(pages)))
        built.tokens += tokens
        built.positions += range(node.start + places.start, node.start + places.stop)
        built.slots += [pages[place // PAGE] * PAGE + place % PAGE for place in places]
        node.length = places.stop
        _attend(built, level, node, first)

    def settle(self, built: Pass, tokens: list[int], logprobs: list[float]) -> list[Request]:
        """Give each row the pass's choices, and return the requests that this completes."""
        ways: dict[Node, dict[_Way, list[Row]]] = {}
        at = 0
        for node, row, draft in built.choices:
            own, held = slice(at, at := at + len(draft) + 1), len(row.answer)
            agreed = row.verify(draft, tokens[own], logprobs[own])
            kept = 0 if self._recurrent else agreed
            way = node.length - len(draft) + kept, tuple(row.answer[held + kept :]), row.finished
            ways.setdefault(node, {}).setdefault(way, []).append(row)
        done = []
        for node, parting in ways.items():
            for (length, pending, finished), rows in parting.items():
                leaf = node if len(rows) == len(node.rows) else self._branch(node, rows, 0 if finished else length)
                leaf.length, leaf.pending = length, list(pending)
                if finished and (request := self._finish(leaf)):
                    done.append(request)
        return done

    def _branch(self, node: Node, rows: list[Row], length: int) -> Node:
        """Move some of a leaf's rows to a new one, with their share of its reserve and a copy of so many tokens."""
        assert node.parent
        share = node.reserved // len(node.rows) * len(rows)
        node.reserved, node.rows = node.reserved - share, [row for row in node.rows if row not in rows]
        leaf = Node(node.parent, node.start, [], share, rows=rows, draft=node.draft and node.draft.branch())
        leaf.pages = [self._free.pop() for _ in range(pages_for(length))]
        self._copies += zip(node.pages, leaf.pages, strict=False)
        if node.state and length:
            leaf.state = self._free_states.pop()
            self._state_copies.append((node.state, leaf.state))
        node.parent.children[leaf] = None
        return leaf

    def _finish(self, leaf: Node) -> Request | None:
        if leaf.draft and self._drafter and leaf.rows[0].stopped:
            leaf.draft.follow(leaf.rows[0].answer)
            self._drafter.learn(leaf.draft.symbols)
        self._remove(leaf)
        self.rows -= len(leaf.rows)
        if leaf.parent is None or leaf.parent.children:
            return None
        self._remove(leaf.parent)
        return leaf.parent.request


def _last_state(node: Node | None) -> int:
    return 0 if node is None else node.state or _last_state(node.parent)


def _attend(built: Pass, level: int, node: Node, first: int) -> None:
    """Let the tokens from `first` on see the node."""
    built.levels += ([] for _ in range(level + 1 - len(built.levels)))
    built.levels[level].append(Segment(first, len(built.tokens), node.start, node.length, node.pages))
