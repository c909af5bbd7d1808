"""Embeddings and reranking, on tiny real models."""

import pickle

import numpy
import pytest
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder

from otel_gpu.testing import capture
from tests.integrations import models

TEXTS = ["a secret cat", "a dog", "far away"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return SentenceTransformer(models.saved_bert(tmp_path_factory.mktemp("bert")), device="cpu")


def counted(spans):
    return [(span.name, span.attributes["inference.inputs"]) for span in spans]


def test_encode_is_one_span_with_the_number_of_inputs(instrument, model):
    untraced = model.encode(TEXTS, batch_size=2)
    instrument(model)
    with capture() as spans:
        assert numpy.array_equal(model.encode(TEXTS, batch_size=2), untraced)
        model.encode("a cat")
        model.encode_query(numpy.array(TEXTS[:2]))
        model.encode([])
    assert counted(spans) == [("encode", 3), ("encode", 1), ("encode", 2), ("encode", 0)]
    assert spans[0].attributes["gen_ai.request.model"] == model.transformers_model.name_or_path
    assert "secret" not in "".join(span.to_json() for span in spans)
    assert b"otel_gpu" not in pickle.dumps(model)


def test_with_no_code_change_a_reranker_has_a_span_too(no_code_change, model, tmp_path):
    reranker = CrossEncoder(
        models.saved_bert(tmp_path, "BertForSequenceClassification", num_labels=1), device="cpu"
    )
    with capture() as spans:
        model.encode(TEXTS, batch_size=1)
        reranker.rank("a cat", TEXTS)
        reranker.predict(("a cat", "a dog"))
    assert counted(spans) == [("encode", 3), ("predict", 3), ("predict", 1)]


@pytest.mark.parametrize(
    ("encoder", "kind"), [(SparseEncoder, "BertForMaskedLM"), (MultiVectorEncoder, "BertModel")]
)
def test_the_other_encoders_have_one_span_too(instrument, tmp_path, encoder, kind):
    model = encoder(models.saved_bert(tmp_path, kind), device="cpu")
    instrument(model)
    with capture() as spans:
        model.encode(TEXTS)
        model.encode_query("a cat")
    assert counted(spans) == [("encode", 3), ("encode", 1)]
