import pytest

from roundtrip.importers.binding import bind
from tests.operators import table
from tests.operators.runner import revisions

RULES, SCHEMAS = table.stock_rules(""), table.standard_schemas()


def test_the_page_is_current():
    assert table.PAGE.read_text() == table.current_page(), "run: python -m tests.operators.table"


def test_only_text_and_image_decoding_are_left_out():
    missing = {name for name, schemas in SCHEMAS.items() if not table.handling(schemas, RULES)}
    assert missing == {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}


@pytest.mark.parametrize("operator", sorted(RULES.keys() & SCHEMAS.keys()))
def test_a_rule_takes_every_attribute_of_every_revision(operator):
    for opset in revisions(operator):
        schema = [schema for schema in SCHEMAS[operator] if schema.since_version <= opset][-1]
        attributes = dict.fromkeys(schema.attributes.keys() - {"pool_strings"}, 1)
        assert bind("", operator, opset, attributes, 1).keywords.items() >= attributes.items()
