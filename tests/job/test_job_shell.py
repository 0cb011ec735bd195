"""A script gives the words that bash would pass, and nothing in it runs."""

import random
import subprocess
from pathlib import Path

import pytest

from conformance.job.errors import JobError
from conformance.job.shell.script import Script
from conformance.job.shell.syntax import Source
from conformance.job.shell.unresolved import is_resolved, shown

SAMPLES = r"""
A="
  --a 1 \
  --b=$((2 * 3))
  $(( 7 / 2 )) ${C:-4}
"; train $A "$A"
---
A=1; train "x ${A} $A y" 'x $A' a\ b "q\"q" "a\b" x$A"y"/$A-e "" --c=${A}k a#b "é" # gone
---
train --a\
b 1 \
  --c
---
A=(--a "1 2" # note
  #--b \
  --c=3 \
); A+=(--d); E=(); train "${A[@]}" ${A[@]} ${A[1]} ${#A[@]} "${A[*]}" "${E[@]}" $A
---
A=--a; A+=" --b"; B="$B --c"; export C=3 D; declare -i E=4; train $A $B $C $E
---
E=; S=x; : ${N:=5}; train ${U:-1} ${E:-2} "${E-3}" ${S:-4} ${S:+--on 1} ${U:+--off} $N ${U:-${V:-"6"}} ${U:-$S}
---
P=/a/b/c.tar.gz; T=True; train ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/a/z} ${P//a/z} ${T,,} ${#T} $(dirname $P)
---
A=8; B="1+2"; let C=A*2; ((D = A - 1)); ((D++)); ((D += 2)); train $(($B*2)) $((B*2)) $[A-1] $C $D $((A-C)) $((A>1?2:3))
---
A=8; train $(expr $A \* 2 + 1) `expr $A / 3` $(echo $A x) $(( (A + 1) * ${A} )) $((010 + 0x10)) $((2**A))
---
M=13B; if [ "$M" = 7B ]; then L=1; elif [[ $M == 13* && -z $U ]]; then L=2; else L=3; fi; train $L
---
N=4; if [ $N -gt 8 -o ! -n "$N" ]; then L=1; elif (( N < 2 )); then L=2; else L=3; fi; train $L
---
T=$1; [ -z "$T" ] && T=2 || T=3; T=${T:-9}; F=false; if $F; then T=4; fi; test $T -eq 2 && U=5; train $T $U $# "$@"
---
M=b; case "$M" in a) L=1;; b|c) L=2;; *) L=3;; esac; case x in y) K=1;; *) K=2;; esac; train $L $K
---
for n in 1 2 3; do A="$A --x$n"; done; while [[ $# -gt 0 ]]; do A=; shift; done; train $A
---
add() { A="$A $1=$2"; }; unused() { A=; }; add --a 1; add --b 2; main() { train $A "$@"; }; main x "y z"
---
A=1; (A=2); B=1; unset B; A=3 train $A ${B:-0} 2>&1 --late 1 | cat
---
A=2; CMD="train --a $A --b '[0]*3 + [1]'"; eval $CMD
---
cd . && train --a 1 &
wait
---
A=1; cat <<END >/dev/null
A=2
END
train $A
---
A=2; B=1; f() { local A=$((A * 2)) C; declare B=5; declare -g D=6; C=3; train $A $B; }; f; train $A $B ${C:-0} $D
---
A=2; f() { [ -z "$U" ] && return; A=4; }; f; declare -i N=2*3; train $A $N
---
for n in 1 2 3 4; do [ $n = 1 ] && continue; A="$A $n"; if [ $n = 3 ]; then break; fi; done; train $A
---
f() { shift; train "$@"; shift 2; train $# ${@:2}; }; f a b c d e; set -- --x "1 2"; train "$@" "${@:2}"
---
train first.py; (exit 0); train again; exit 0; train never
---
if [ -d / ]; then A=2; else echo no; exit 1; fi; die() { exit 1; }; [ -d / ] || { A=3; die; }; train $A
---
N=2; read -r -d '' A <<END
  --a $N \
  --b "${N}" $((N * 2))
END
B=$(cat <<'END'
--c $N
END
)
C=$(cat <<-END
	--d $N
	END
)
train $A $B $C
"""
SCRIPTS = SAMPLES.split("---\n")


def words_of(text, **environment):
    script = Script(Path("launch.sh"), environment)
    script.follow(Source.parse("launch.sh", text))
    return [word for command in script.commands if command.words[0] == "train" for word in command.words[1:]]


def words_from_bash(text):
    program = f"set -f; train() {{ printf '%s\\0' \"$@\"; }}\n{text}"
    output = subprocess.run(["bash", "-c", program], capture_output=True, check=True, env={"PATH": "/usr/bin:/bin"})
    return output.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("text", SCRIPTS, ids=range(len(SCRIPTS)))
def test_words_are_those_of_bash(text):
    assert words_of(text) == words_from_bash(text)


def test_arithmetic_is_that_of_bash():
    draw = random.Random(0)

    def expression(depth):
        if not depth:
            return draw.choice(["A", "$B", "${C}", "3", "17"])
        left, right, space = expression(draw.randrange(depth)), expression(depth - 1), draw.choice(["", " "])
        sign = draw.choice(["+", "-", "*", "*", "/", "%", "<", "==", "&&", "||"])
        text = space.join([left, sign, expression(0) if sign in "/%" else right])
        return draw.choice([text, text, f"({text})", f"(-({text}))"])

    text = "A=7; B=12; C=5\n" + "".join(f"train $(( {expression(4)} ))\n" for _ in range(300))
    assert words_of(text) == words_from_bash(text)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("train $TP", "$TP"),
        ("TP=$1; train $((TP * 2))", "$1"),
        ("TP=$(nproc); train ${TP:-2}", "$(nproc)"),
        ("train $((8 / 0))", "8 / 0"),
        ("A=A; train $((A))", "$A"),
        ("TP=1; read TP; train $TP", "$TP"),
        ("TP=1\nif [ -d /fast ]; then TP=2; fi; train $TP", "line 2"),
        ("TP=1; grep -q x y || TP=2; train $TP", "$TP"),
        ("TP=1; case $(hostname) in a*) TP=2;; esac; train $TP", "$TP"),
        ("TP=1; printf -v TP %d 4; train $TP", "$TP"),
        ("TP=1; f() { [ -d /fast ] && return; TP=2; }; f; train $TP", "$TP"),
        ("for TP in 1 2; do grep -q $TP x && break; done; train $TP", "$TP"),
        ("TP=1; if [ -d x ]; then TP=2; [ -z $DATA ] && exit 1; fi; train $TP", "$TP"),
        ("TP=1; for f in *.bin; do TP=$((TP + 1)); done; train $TP", "$TP"),
    ],
)
def test_what_only_a_running_shell_knows_is_named(text, named):
    (word,) = words_of(text)
    assert not is_resolved(word)
    assert named in shown(word)


def test_an_open_branch_keeps_what_both_sides_share():
    first, second, doubtful = words_of('A="--a 1"; if [ -f x ]; then A="$A --b"; fi; train $A')
    assert (first, second) == ("--a", "1")
    assert not is_resolved(doubtful)


def test_a_guard_against_missing_arguments_is_passed():
    assert words_of('[ $# = 0 ] && exit; python prepare.py; [ -n "$DATA" ] || exit 1; train 2') == ["2"]


def test_the_environment_fills_defaults():
    assert words_of("train ${TP:-1} $PP; PP=3; train $PP", TP="4", PP="2") == ["4", "2", "3"]


def test_nothing_is_executed(tmp_path):
    made = tmp_path / "made"
    words_of(
        f"touch {made}; A=$(touch {made}); B=`touch {made}`; eval touch {made}; echo >{made}; train <(touch {made})"
    )
    assert not made.exists()


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "A=xx" + '; A="$A$A"' * 40,
        "f() { :; }" + "; " + "for a in 1 2 3; do " * 12 + " f" + "; done" * 12,
    ],
)
def test_a_script_without_end_is_refused(text):
    with pytest.raises(JobError):
        words_of(text)
