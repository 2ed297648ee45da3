"""Finding loop statements in source text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from advisor_nb.attribution.statements import SourceFile

C = """\
#define EACH(i) for (int i = 0; i < n; i++)
/* for (;;) { */ char *s = "while (1) {";
#pragma omp parallel for \\
    schedule(static)
for (int i = 0; i < n; i += 2)
    if (a[i]) b[i] = 0;
    else {
        do j++;
        while (j < 3);
    }
for (auto x : v) while (*p) p++;
after();
"""

FORTRAN = """\
outer: DO j = 1, n  ! do not mind this
  do i = n, 1, -2
    a(i, j) = 0
  enddo
  done = 1
  do while (x > 0)
  end do
END DO outer
"""

FIXED_FORM = """\
C     DO 99 K = 1, N
      DO 10 J = 1, N
      DO 10 I = 1, MIN(J, N)
   10 A(I,J) = 0
"""


def spans(path, text):
    return [(s.start[0], s.end[0], s.step) for s in SourceFile(path, text).statements]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_c(newline):
    text = C.replace("\n", newline)
    assert spans("a.cpp", text) == [(5, 10, 2), (8, 9, None), (11, 11, 1), (11, 11, None)]
    source = SourceFile("a.cpp", text)
    assert [statement.has_directive for statement in source.statements] == [True, False, False, False]
    assert source.statements[0].is_controlled_at((3, 9))
    assert source.statements[1].is_controlled_at((9, 18))
    assert [len(source.around(position)) for position in ((11, 6), (11, 29), (11, 0), (12, 1))] == [
        1,
        2,
        2,
        0,
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_fortran(newline):
    assert spans("a.F90", FORTRAN.replace("\n", newline)) == [(1, 8, 1), (2, 4, 2), (6, 7, None)]
    assert spans("a.f", FIXED_FORM.replace("\n", newline)) == [(2, 4, 1), (3, 4, 1)]


WORDS = [
    "for",
    "while",
    "do",
    "if",
    "else",
    "end do",
    "10",
    "x",
    "(",
    ")",
    "{",
    "}",
    ";",
    "\n",
    "\n#pragma omp\n",
    '"',
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=25), st.sampled_from(["a.c", "a.f90", "a.f"]))
def test_any_text_gives_statements_within_it(words, path):
    text = " ".join(words)
    for statement in SourceFile(path, text).statements:
        assert 1 <= statement.start[0] <= statement.end[0] <= text.count("\n") + 1
