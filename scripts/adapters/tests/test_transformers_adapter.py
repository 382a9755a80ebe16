import unittest

from gate_case import ADAPTERS
from transformers import AutoTokenizer

from line_protocol import Refusal
from transformers_adapter import chat_prompt


class ChatPrompt(unittest.TestCase):
    def setUp(self):
        folder = ADAPTERS.parents[1] / "fixtures/models/next-token"
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def test_a_template_gets_the_date_that_driftgate_gives_it(self):
        self.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
        prompt = chat_prompt(self.tokenizer, [{"role": "user", "content": "Hello"}])
        self.assertEqual(prompt, "26 Jul 2024: Hello")

    def test_a_template_s_own_exception_is_a_refusal(self):
        with self.assertRaisesRegex(Refusal, "no system role"):
            chat_prompt(self.tokenizer, [{"role": "system", "content": "Hello"}])
