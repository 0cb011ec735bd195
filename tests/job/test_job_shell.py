"""A script gives the words that bash would pass, or the line that keeps them from being known. Nothing in it runs."""

import pytest

from conformance.job.errors import JobError
from conformance.job.shell.unresolved import assumed, is_resolved, place, shown
from tests.job.bash_oracle import Folder, doubts


def scripts(text):
    """One a line, with ⏎ for a line break."""
    return [line.replace("⏎", "\n") + "\n" for line in text.strip().splitlines()]


EXACT = r"""
A="⏎  --a 1 \⏎  --b=$((2 * 3))⏎  $(( 7 / 2 )) ${U:-4}⏎"; TRAIN $A "$A"
A=1; TRAIN "x ${A} $A y" 'x $A' a\ b "q\"q" "a\b" x$A"y"/$A-e "" --c=${A}k a#b "é" $ "a$" $'a\tb' # gone
AB=1; TRAIN --a\⏎b $A\⏎B \⏎  `# a comment` \⏎  --c
A=(--a "1 2" # note⏎ #--b \⏎ --c=3 \⏎); A+=(--d); E=(); TRAIN "${A[@]}" ${A[@]} ${A[1]} ${#A[@]} "${A[*]}" "${E[@]}" $A
A=("" x); A=y; B=(""); TRAIN "${A[@]}" "${B[@]}" "a${A[@]}b" "${!A[@]}" "${E[*]}" "$@" "$*"
A=--a; A+=" --b"; B="$B --c"; export C=3 D; declare -i E=4; readonly R=5; TRAIN $A $B $C $E $R $UNSET $1 $INHERITED
TP=1; export "TP=4"; N=PP; export $N=2 "$N"2="a b"; TRAIN $TP $PP $PP2
A=1; V="x y"; export A=2 B=$A C=$V; TRAIN $A $B "$C"
TP=1; run() { TRAIN $TP; }; TP=4 run
TP=1; f() { TP=5; }; TP=4 f; TP=3 true; TP=2 TRAIN $TP
A=1 B=$A; A=2 $EMPTY; TRAIN $A $B
if [ -n $EMPTY ]; then A=1; else A=2; fi; [ -z $EMPTY ] && B=1; [ $EMPTY = 1 ] || C=1; TRAIN $A $B $C
A=1; [ $EMPTY != x ] && A=2; [ $EMPTY -eq 0 ] && A=3; [[ $EMPTY -eq 0 ]] && B=1; TRAIN $A $B
A=1; (A=2); echo | A=3; A=4 & B=$(A=5; echo $A); { A=6; } | cat; TRAIN $A $B
A=1; echo 2 | read A; echo 3 | while read -r line; do A=4; done; TRAIN $A
E=; S=x; : ${N:=5}; TRAIN ${U:-1} ${E:-2} "${E-3}" ${S:-4} ${S:+--on "a b"} ${U:+--off} $N ${U:-${V:-"6"}} "${U:-a b}"
A=abcdef; N=1; TRAIN ${A:$N+1} ${A:N:2} "${A:9}" ${#A}
P=/a/b/c.tar.gz; T=True; TRAIN ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P%"*"} ${T,,} ${T^^} $(dirname $P) `basename $P`
A=8; B="1+2"; let C=A*2; ((D = A - 1)); ((D++)); ((D += 2)); TRAIN $(($B*2)) $((B*2)) $(("$A"*2)) $[A-1] $C $D
A=010; I=1; TRAIN $((A + 1)) $((I++)) $I $((-7 / 2)) $((-7 % 2)) $((-2**2)) $((2**3**2)) $((2**63)) $((U?2:3))
A=8; TRAIN $(expr $A \* 2 + 1) `expr $A / 3` $(echo $A x) "$(echo a; echo b >&2; echo c)"
W=$(($MISTYPED*$INHERITED))⏎TRAIN 1
M=13B; if [ "$M" = 7B ]; then L=1; elif [[ $M == 13* && -z $U ]]; then L=2; else L=3; fi; TRAIN $L
M=13B; [[ $M == "13*" ]] && A=1; [ $M = '13*' ] && B=1; [[ ! $M != 1?B || x = y ]] && C=1; TRAIN $A $B $C
N=4; if [ $N -gt 8 -o a = b ]; then L=1; elif (( N < 2 )); then L=2; elif ! test $N; then L=3; else L=4; fi; TRAIN $L
T=$1; [ -z "$T" ] && T=2 || T=3; F=false; if $F; then T=4; fi; false && A=1 || B=1 && C=1; TRAIN $T $A $B $C $#
M=b; case "$M" in a) L=1;; b|c) L=2;; *) L=3;; esac; case x in (y) K=1;; "*") K=3;; *) K=2; esac; TRAIN $L $K
for n in 1 2 3 4; do [ $n = 1 ] && continue; A="$A $n"; if [ $n = 3 ]; then break; fi; done; TRAIN $A $n
A=1; while [[ $# -gt 0 ]]; do A=; shift; done; for a; do A=2; done; while getopts t: o; do A=3; done; TRAIN $A
add() { A="$A $1=$2"; }; function unused { A=; }; add --a 1; main() { shift; TRAIN $A "$@" $#; }; main x "y z"
A=2; B=1; f() { local A=$((A * 2)) C; declare B=5; declare -g D=6; C=3; E=$A$B; }; f; TRAIN $A $B ${C:-0} $D $E
A=2; f() { [ -z "$U" ] && return 1; A=4; }; f || B=1; TRAIN $A $B
set -- --x "1 2" 3; shift 9; TRAIN "$@" "${@:2}" $2
set -euxo pipefail; false || true; ! true; [ a = b ] && A=1; B=1; unset B; TRAIN ${A:-0} ${B-0} "$@"
TRAIN [0]*3+[1]*58 ~/data "~/data" --a=~/b {a} a}
D=~/data; TRAIN $D
OLD=$IFS; IFS=,; IFS=$OLD; A="a,b c"; TRAIN $A
IFS=$'\n\t'; A=(a "b c"); N=1; TRAIN "${A[@]}" $N
source conf.sh; TRAIN $C
cd sub && . ./conf.sh; TRAIN $C
source "$(dirname "$0")/sub/conf.sh"; TRAIN $C
D=$(cd "$(dirname "${BASH_SOURCE[0]}")" >/dev/null 2>&1 && pwd); source "$D/conf.sh"; TRAIN $C $D
D=$(dirname $(realpath $0)); source $D/conf.sh; TRAIN $C
source /usr/local/Ascend/ascend-toolkit/set_env.sh; . /usr/local/Ascend/nnal/atb/set_env.sh; TRAIN ${TP:-2} $MORE
source absent.sh; TP=2; mkdir -p logs; TRAIN $TP
A=1; cat <<END >/dev/null⏎A=2⏎END⏎TRAIN $A
N=2; B=$(cat <<'END'⏎--c $N⏎END⏎); C=$(cat <<-END⏎	--d $N "q" \⏎ x⏎	END⏎); TRAIN $B $C
A=2; CMD="TRAIN --a $A --b '[0]*3 + [1]'"; eval $CMD
A=2; bash -c "TRAIN $A 'x y'"
exec TRAIN 1; TRAIN 2
A=1 nohup env B=2 TRAIN >log 2>&1 --late 1 </dev/null &⏎wait
time TRAIN 1; exit 0; TRAIN 2
if [ -d / ]; then A=2; else echo no; exit 1; fi; die() { exit 1; }; [ -d / ] || { A=3; die; }; TRAIN $A
if [ -f a ]; then TRAIN 1; else TRAIN 1 | cat; fi
for try in 1 2; do TRAIN 1 && break; done
LOG=$(date).log; ADDR=$(hostname -I | awk '{print $1}'); mkdir -p logs; TRAIN 1 | tee $LOG
A=1; echo --fp16; trap 'echo' EXIT; prepare --quickly; TRAIN $A
H=(a b); for i in "${!H[@]}"; do if [ "$(hostname)" == "${H[$i]}" ]; then RANK=$i; break; fi; done; TRAIN ${#H[@]}
for ((i = 0; i < 2; i++)); do echo $i; done; python convert_ckpt.py --bf16 --num-layers 2; TRAIN 1
"""

# The second line is the one to be named.
UNRESOLVED = r"""
TP=1⏎source absent.sh⏎TRAIN $TP
:⏎source "$(hostname).sh"⏎TRAIN ${TP:-1}
:⏎. absent.sh⏎X=; if [ "$REUSE" = 1 ]; then X=--fp16; fi⏎TRAIN $X
source absent.sh; TP=1⏎configure⏎TRAIN $TP
echo C=2 > conf.sh⏎source conf.sh⏎TRAIN $C
cd /absent⏎source conf.sh⏎TRAIN $C
TP=1⏎eval "$(hostname)"⏎TRAIN $TP
TP=1⏎export $(cat .env)⏎TRAIN $TP
TP=1⏎$(hostname) x⏎TRAIN $TP
:⏎A=$(<conf.sh)⏎TRAIN $A
set -u⏎TP=$1⏎TRAIN $TP
:⏎torchrun pretrain_gpt.py $(cat more) --bf16
:⏎TP=$(nproc)⏎TRAIN ${TP:-2}
:⏎TP=$((8 / 0))⏎TRAIN $TP
:⏎TP=$((1 << 2))⏎TRAIN $TP
A="a b"⏎source absent.sh⏎TRAIN ${A:+--fp16}
TP=1⏎read TP⏎TRAIN $TP
TP=1⏎printf -v TP %d 4⏎TRAIN $TP
TP=1⏎: $((1 + (TP = 2)))⏎TRAIN $TP
TP=1⏎if [ -d /fast ]; then TP=2; fi⏎TRAIN $TP
A="--save x"⏎[ -f x ] || A="$A --fp16"⏎TRAIN $A
A=(--a)⏎[ -f x ] || A+=(--fp16)⏎TRAIN "${A[@]}"
TP=1⏎case $(hostname) in a*) TP=2;; esac⏎TRAIN $TP
TP=1⏎[[ a =~ ^(a|b)$ ]] && TP=2⏎TRAIN $TP
TP=1⏎f() { [ -d /fast ] && return; TP=2; }⏎f; TRAIN $TP
TP=1⏎f() { [ -d /fast ] || local TP; TP=2; }⏎f; TRAIN $TP
:⏎for TP in 1 2; do grep -q $TP x && break; done⏎TRAIN $TP
TP=1⏎for f in /data/*.bin; do TP=$((TP + 1)); done⏎TRAIN $TP
A=1; B=1; C=1⏎while grep -q x y; do A=$B; B=$C; C=2; done⏎TRAIN $A
:⏎for TP in 1 2; do TRAIN $TP; done
TRAIN 1⏎TRAIN 2
if [ -f a ]; then TRAIN 1⏎else TRAIN 2; fi
A=a,b; IFS=,⏎TRAIN $A
:⏎TRAIN *.sh
:⏎TRAIN --x{1,2}
:⏎TRAIN ~root/x
:⏎TRAIN $RANDOM
N=TP; TP=2⏎TRAIN ${!N}
A=(1 2)⏎A[1]=3⏎TRAIN ${A[@]}
declare -i TP⏎TP=2*2⏎TRAIN $TP
TP=1⏎declare -n R=TP; R=2⏎TRAIN $TP
readonly TP=1⏎TP=2⏎TRAIN $TP
:⏎shopt -s nullglob⏎TRAIN [0]*3
:⏎set -f⏎TRAIN 1
:⏎trap 'TP=2' DEBUG⏎TP=1; TRAIN $TP
TP=2⏎bash -c 'TRAIN $TP'
:⏎ssh host TRAIN
:⏎echo --fp16 | xargs TRAIN
:⏎torchrun $(cat options) pretrain_gpt.py --bf16
N=8⏎source absent.sh⏎torchrun --nproc_per_node $N pretrain_gpt.py --bf16
"""

REFUSED = {
    "TRAIN \\\n --a 1 \\ \n --b": "if a space follows it",
    'A="--a 1\n --b \\ \n --c"; TRAIN $A': "if a space follows it",
    'A="--a 1\n # --b\n --c"; TRAIN $A': "starts no comment",
    'A="\n--a 1 #was 2\n"; TRAIN $A': "starts no comment",
    "TRAIN\n --a 1": "runs --a as a command",
    "A=--a; TRAIN \\\n$B; $A": "runs --a as a command",
    "TRAIN \\\n \u2013swiglu": "long dash",
    "TRAIN \\\n\u00a0\u00a0--swiglu": "invisible character",
    ":\nA=\u201c--a 1\u201d; TRAIN \u201cx\u201d": "curly quotes",
    ":\nTRAIN\r": "CRLF",
    ':\n[ -n "$DATA" ] || exit 1\nTRAIN': "exits here",
    "set -u\nA=$DATA\nTRAIN": "DATA is not set",
    "set -e; N=0\n((N++))\nTRAIN": "set -e",
    ":\n: ${DATA:?}\nTRAIN": "DATA is not set",
    "TP=1\nA=$((1 +)); TP=2\nTRAIN $TP": "arithmetic",
    'A=1\nB="--num-layers 8\n': "check the quotes",
    "TRAIN\nfi": "from 'fi' on",
    ":\nf() { f; }; f": "nested more than",
    "\nsource job.sh": "nested",
    ":\n" + "$(" * 5000: "nested more than",
    ":\n" + "A=(" * 5000: "nested more than",
    ":\n" + "f() { " * 5000: "nested",
    ":\n" + "a " * 100_000: "more than 50000 words",
    ":\nA=xx" + '; A="$A$A"' * 40: "gave up",
    ":\n" + "for a in 1 2 3; do " * 12 + ":" + "; done" * 12: "gave up",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Folder(tmp_path)


@pytest.mark.parametrize("text", scripts(EXACT), ids=lambda text: text[:40])
def test_words_are_those_of_bash(folder, text):
    launch = folder.read(text)
    assert not doubts(launch)
    assert folder.run() == [launch.words]
    assert (launch.program, launch.world_size()) == ("pretrain_gpt.py", 8)


@pytest.mark.parametrize("text", scripts(UNRESOLVED), ids=lambda text: text[:40])
def test_what_could_change_the_flags_is_named_by_line(folder, text):
    assert any(doubt.startswith("job.sh, line 2:") for doubt in doubts(folder.read(text)))


@pytest.mark.parametrize("text", REFUSED, ids=lambda text: text[:40])
def test_a_refusal_names_its_cause_and_line(folder, text):
    with pytest.raises(JobError, match=f"job.sh, line 2: .*{REFUSED[text]}"):
        folder.read(text + "\n")


def test_values_from_before_an_unread_file_are_assumed(folder):
    launch = folder.read('A="--a 1"; ON=1\nsource absent.sh\n[ $ON = 1 ] && B=--b\nTRAIN $A $B ${C:-3} $D $(date)')
    assert [assumed(word) for word in launch.words] == ["--bf16", "--a", "1", "--b", "3", "", None]
    assert (shown(launch.words[1]), place(launch.words[1])) == ("$A", "job.sh, line 2")
    assert launch.notes == ["job.sh, line 2: absent.sh is sourced, but could not be read"]


@pytest.mark.parametrize("test", ["[ -f x ]", "[ ! -f x ] ||", "! [ -f x ]"])
def test_an_open_branch_keeps_what_both_ways_share(folder, test):
    launch = folder.read(f'A="--a 1"; {test if "|" in test else test + " &&"} A="$A --b"; TRAIN $A')
    assert [is_resolved(word) for word in launch.words] == [True, True, True, False]


def test_nothing_is_executed(folder):
    folder.read("touch made; A=$(touch made); B=`touch made`; eval touch made; echo >made; TRAIN <(touch made)")
    assert not (folder.path / "made").exists()
