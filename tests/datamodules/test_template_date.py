"""Chat templates that print today's date."""

from datamodules.tokens.chat_template import Message, render, self_contained


def test_a_template_prints_one_fixed_date_whichever_day_a_run_begins():
    template = self_contained("Today: {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }}", {})
    assert render(template, [Message("user", "Hello")]) == "Today: 26 Jul 2024. Hello"
