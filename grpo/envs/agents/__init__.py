"""Trains the users' own agent, which talks to the policy through OpenAI's or Anthropic's API.

environment.py ──starts──► launcher.py ──forks──► process.py (one episode at a time), shared_process.py (many)
     ▲                                                │ HTTP
session.py ◄── exchange.py ◄── *_api.py ◄── endpoint.py
(limits; history.py has the tokens, codec.py makes them, and answers.py reads them)
"""
