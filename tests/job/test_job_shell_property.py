"""Drawn scripts are run by real bash. The reader gives the same words, or says that it cannot."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.job.errors import JobError
from tests.job.bash_oracle import Folder, doubts

# Alternatives are separated by ¦, and <rule> stands for a drawn instance. The first alternative ends the recursion.
GRAMMAR = {
    "name": "A¦B¦C¦N",
    "number": "2¦3¦010¦17¦N¦$N¦${N}¦(<sum>)¦-<number>¦!N",
    "sum": "<number>¦<number> + <sum>¦<number>-<sum>¦<number>*<sum>¦<sum> / 3¦<sum>%5¦<number>**2¦<sum> < <sum>"
    "¦<sum> == <sum>¦<sum> && <sum>¦<sum> || <sum>¦N ? <sum> : <sum>",
    "value": "$<name>¦${<name>}¦${<name>:-<word>}¦${<name>-<word>}¦${<name>:+<word> <word>}¦${<name>+<word>}"
    "¦${<name>:=<word>}¦${#<name>}¦${<name>:1}¦${<name>:$N+1:2}¦${<name>#<pattern>}¦${<name>%%<pattern>}¦${<name>^^}"
    "¦${L[@]}¦${L[*]}¦${L[1]}¦${#L[@]}¦${L[@]:-<word>}¦$@¦$*¦$1¦$#¦$((<sum>))¦$(echo <words>)¦`echo $<name>`",
    "quoted": "a b¦¦ ¦<value>¦<value>¦<quoted><quoted>¦\\\"¦\\a¦'¦\\\n¦\n¦*¦\\$",
    "word": "a¦--b¦1¦0¦<value>¦<value>¦\"<quoted>\"¦\"<quoted>\"¦'x $A'¦''¦<word><word>¦a\\ b¦a\\\nb¦[0]*3¦x=y¦~/d",
    "words": "<word>¦<word> <words>¦<word> \\\n <words>",
    "pattern": 'a¦*¦a*¦?¦[a-c]¦"*"¦$<name>¦"$<name>"¦*<pattern>',
    "test": 'true¦false¦[ <word> ]¦[ -n <word> ]¦[ -z <word> ]¦[ <word> = <word> ]¦[ ! "$<name>" != <word> ]'
    "¦[ $N -gt 1 ]¦test <words>¦[[ <inner> ]]¦(( <sum> ))¦! [ <word> ]"
    "¦<test> && <test>¦<test> || <test>¦f <words>¦<open>",
    "inner": "-z $<name>¦<word>¦<word> == <pattern>¦$N -le 2¦! -n <word>¦<inner> && <inner>¦<inner> || <inner>",
    "open": "[ -f conf.sh ]¦[ -f absent ]¦cat absent¦cat conf.sh | cat",
    "variable": "A¦B¦C",
    "assignment": "<variable>=<word>¦<variable>=<word>¦<variable>+=<word>¦<variable>=¦N=$((<sum>))"
    "¦L=(<words>)¦L+=(<words>)",
    "statement": '<assignment>¦<assignment>¦<assignment> <assignment>¦export <assignment> "<variable>=<quoted>"'
    "¦declare <assignment>¦unset <variable>¦((N++))¦let N+=2¦set -- <words>¦shift¦<variable>=<word> f <words>¦f <words>"
    "¦if <test>; then <block>; fi¦if <test>\nthen <block>\nelif <test>; then <block>; else <block>; fi"
    "¦<test> && <assignment>¦<test> || { <block>; }¦( <block> )¦{ <block>; } | cat¦{ <block>; } >/dev/null"
    "¦case <word> in <pattern>|<pattern>) <block>;; *) <block>;; esac¦for <variable> in <words>; do <pass>; done"
    "¦<variable>=$( <block>; echo <word>)¦source conf.sh"
    "¦<variable>=<word> source conf.sh¦eval '<variable>=1'¦echo <words> # <variable>=1\n:¦<rare>",
    "rare": "set -e¦set -u¦IFS=a¦read <variable>¦printf -v <variable> x¦readonly <variable>¦declare -i <variable>"
    "¦cd sub¦source absent¦<test> || exit¦<variable>={a,b}¦L=(*.sh {1..2})¦L[1]=<word>¦: $((1 + N++))"
    "¦for ((i = 0; i < 2; i++)); do <pass>; done¦for i in $(cat conf.sh); do <pass>; done",
    "block": "<statement>¦<statement>; <statement>¦<statement>\n<statement>",
    "pass": "<block>¦<test> && break; <block>¦<block>; <test> || continue; <assignment>",
    "body": "<assignment>¦local <assignment>; <body>¦[ <word> = a ] && return; <body>¦<open> || return 1; <body>"
    "¦local <variable>; <body>¦shift; <body>¦<assignment>; <body>¦export <assignment>¦<assignment>; [ <word> ]",
    "script": 'N=2\nf() { <body>; }\n<block>\n<block>\nTRAIN <words> "$A" "$B" $C $N "${L[@]}"\n',
}


def instance(rule, draw, depth=0):
    choices = GRAMMAR[rule].split("¦")
    text = draw.choice(choices) if depth < 7 else choices[0]
    head, *pieces = text.replace(" < ", " \0 ").split("<")
    for name, _, rest in (piece.partition(">") for piece in pieces):
        head += instance(name, draw, depth + 1) + rest
    return head.replace("\0", "<")


def judge(folder, script):
    try:
        launch = folder.read(script)
    except JobError:
        return "refused"
    if doubts(launch):
        return "unresolved"
    calls = folder.run()
    # Behind an open condition, the script may end before it launches.
    assert calls == [launch.words] or (not calls and ("exit" in script or "set -" in script)), script
    return "same"


@pytest.mark.depth("default")
def test_the_reader_agrees_with_bash_or_says_that_it_cannot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, outcomes = Folder(tmp_path), Counter()

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(st.randoms(use_true_random=True).map(lambda draw: instance("script", draw)))
    def check(script):
        outcomes[judge(folder, script)] += 1

    check()
    assert outcomes["same"] > outcomes.total() / 2, outcomes
    assert outcomes["unresolved"]
