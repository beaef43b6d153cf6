"""Turns the form that a reply must have into a grammar for the generators: choices, JSON, or calls of tools."""

from grpo.envs.forms.grammars import Form, Grammars
from grpo.envs.forms.lark import BadForm

__all__ = ["BadForm", "Form", "Grammars"]
