"""Trained models are healthy. It downloads their weights: `make pretrained`."""

import numpy as np

import jinit
from examples import gpt2, resnet18, smollm2

TEXT = (
    "The river rose through the night, and by morning the lower road was under water. "
    "The baker opened late, the school stayed shut, and the children went down to the "
    "bridge to watch whole trees float past."
)


def assert_no_finding(report):
    assert report.ok, report.verdict
    assert "Note:" not in report.verdict


def test_gpt2():
    tokens = np.array(gpt2.tokenizer().encode(TEXT).ids)
    assert_no_finding(jinit.diagnose(gpt2.load(), tokens))


def test_smollm2():
    tokens = np.array([smollm2.tokenizer().encode(TEXT).ids])
    assert_no_finding(jinit.diagnose(*smollm2.load(), tokens))


def test_resnet18():
    assert_no_finding(jinit.diagnose(resnet18.load(), resnet18.photographs()))
