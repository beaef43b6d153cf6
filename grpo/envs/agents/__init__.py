"""Trains the users' own agent, which talks to the policy through OpenAI's API.

environment.py ──starts──► launcher.py ──forks──► process.py: the agent
     ▲                                                │ HTTP
session.py ◄── chat_api.py, responses_api.py ◄── endpoint.py
(limits; history.py has the tokens)
"""
