"""Seeded random functions, in the syntax that compiles, and the same as plain Python."""

import importlib.util
import random
import textwrap

HEAD = """
from decimal import Decimal
from pgdurable_celery import steps
from tests.functions.oracle import Broke, Worse, echo, pair, picky

TABLE = {"a": 1, "b": 2, 3: (4, 5)}
FEW = {1, 2, 5}

@steps.inline
def helper(n, step=2):
    total = 0
    for i in range(n % 4):
        if picky(i + n) == 3:
            return -total
        total += step
    return total

"""
NUMBERS, ERRORS = (
    "abc",
    ["Broke", "Worse", "ValueError", "LookupError", "(KeyError, ZeroDivisionError)", "Exception"],
)


class Writer:
    def __init__(self, seed):
        self.rng, self.loops, self.counters, self.errors = random.Random(seed), 0, 0, []

    def fill(self, forms, depth, **more):
        """Pick a form, and write each of its holes."""
        holes = {
            "N": self.number,
            "T": self.test,
            "L": self.members,
            "S": self.text,
            "V": lambda _: self.rng.choice(NUMBERS),
            **more,
        }
        head, *rest = self.rng.choice(forms).split("$")
        return head + "".join(holes[each[0]](depth - 1) + each[1:] for each in rest)

    def number(self, depth):
        simple = ["$V", "$V", "0", "1", "2", "5", "-3", "len(xs)", "len(d)"]
        forms = [
            "echo($N)", "echo($N)", "picky($N)", "picky(n=$N)", "($N + $N)", "($N - $N)", "($N * $N % 50)", "($N // $N)",
            "($N if $T else $N)", "($N or $N)", "($N and $N)", "max($N, $N)", "sum($L)", "$L[$N % 3]", "len($S)",
            "d.get(str($N), $N)", "pair($N, $N)[1]", "helper($N)", "helper(step=$N, n=$N)", "TABLE[3][$N % 2]", "abs(-$N)",
            "int(Decimal($N) / 4 * 3)", "round($N / 3)", "pair(*[$N], **{'b': $N})[0]", "len({$N, $N})",
            "{1: $N, 2: $N}[$N % 2 + 1]", "min($L, key=lambda v: -v, default=$N)",
        ]  # fmt: skip
        return self.fill(forms if depth > 0 else simple, depth)

    def test(self, depth):
        forms = [
            "$N < $N",
            "$N == $N",
            "$N <= $N < $N",
            "$N in $L",
            "$N not in FEW",
            "not $N",
            "($T and $T)",
            "($T or $T)",
            "$N",
            "'1' in $S",
        ]
        return self.fill(forms if depth > 0 else forms[:2], depth)

    def members(self, depth):
        forms = [
            "[$N, $N, $N]", "[*$L, $N]", "sorted($L)", "$L[1:]", "($L + $L)[:5]", "[v + $N for v in $L]",
            "[echo(v) for v in $L if $T]", "[p * q for p, q in zip($L, $L)]", "[w for v in $L for w in (v, $N)][:4]",
            "list(pair($N, $N))", "echo($L)", "list({v: picky(v) for v in $L}.values())",
            "[i + q for i, (p, *_, q) in enumerate([($N, 1, $N)])]",
        ]  # fmt: skip
        return self.fill(forms if depth > 0 else ["xs[:4]", "[$V, 2, 3]", "list(range(3))"], depth)

    def text(self, depth):
        simple = [
            "s[:8]",
            "'x'",
            'f"{a:03}|{b!r:>{c % 5}}"',
            *(f'f"{{{each}}} {{type({each}).__name__}}"' for each in self.errors),
        ]
        forms = [
            "str($N)",
            "$S.upper()",
            "($S + $S)",
            "'-'.join([str(v) for v in $L])",
            "('%s=%d' % ($S, $N))",
            "echo($S)",
            "$S.replace('1', $S)[:9]",
        ]
        return self.fill(forms + simple if depth > 0 else simple, depth)

    def block(self, depth):
        return "\n" + textwrap.indent(
            "\n".join(self.statement(depth) for _ in range(self.rng.randint(1, 3))), "    "
        )

    def body(self, depth):
        self.loops += 1
        text, self.loops = self.block(depth), self.loops - 1
        return text

    def handler(self, depth):
        self.errors.append(name := f"e{len(self.errors)}")
        text = self.block(depth) + self.rng.choice(
            ["", "", "\n    raise", f"\n    s = str({name})", f"\n    raise Worse(a) from {name}"]
        )
        self.errors.pop()
        return f"except {self.rng.choice(ERRORS)} as {name}:{text}"

    def statement(self, depth):
        simple = [
            "$V = $N", "$V = $N", "$V += $N", "$V, $V = $N, $N", "$V = $V = $N", "echo($N)", "picky($N)", "xs.append($N)",
            "xs += $L", "xs = $L[:]", "d[str($N)] = $N", "d['k'] += $N", "s = $S", "$V = echo($V) + ($V := $N) + $V",
            "$V, *xs = $L", "if $T: return [$N, s]", "if $T: raise Broke($S)", "assert $T, $S", "xs.sort(reverse=bool($T))",
            "$V, $V = pair($N, $N)", "xs[$N % 3] = $N", *["if $T: break", "if $T: continue"] * bool(self.loops) * 2,
        ]  # fmt: skip
        self.counters += 1
        counter = f"n{self.counters}"
        forms = [
            "if $T:$B", "if $T:$B\nelif $T:$B\nelse:$B", "for $V in $L[:3]:$O", "for $V in range($N % 3):$O\nelse:$B",
            f"{counter} = 0\nwhile ({counter} := {counter} + 1) < 4 and $T:$O",
            f"{counter} = 2\nwhile {counter} := {counter} - 1:$O\nelse:$B", "try:$B\n$H", "try:$B\n$H\n$H\nelse:$B",
            "try:$B\nfinally:$B", "try:$B\n$H\nfinally:$B",
        ]  # fmt: skip
        is_simple = depth <= 0 or self.rng.random() < 0.45
        parts = {"B": self.block, "O": self.body, "H": self.handler}
        parts = {name: lambda _, write=write: write(depth - 1) for name, write in parts.items()}
        return self.fill(simple if is_simple else forms, self.rng.randint(1, 3), **parts)

    def function(self):
        start = "xs = [a, b, 1]\nd = {'k': 0}\ns = 'go'\nc = 7\n"
        statements = (
            self.fill(
                ["$B", "$B", "try:$I\nexcept Exception as e:\n    s = f'{type(e).__name__} {e}'"],
                0,
                B=lambda _: self.statement(3),
                I=lambda _: self.block(2),
            )
            for _ in range(4)
        )
        return (
            "def program(a, b):\n"
            + textwrap.indent(start + "\n".join(statements) + "\nreturn a, b, c, xs, d, s", "    ")
            + "\n"
        )


def load(text, folder, name="program"):
    (file := folder / f"{name}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def random_function(seed, folder):
    text = HEAD + Writer(seed).function()
    return load(text, folder, f"program_{seed}").program, text
