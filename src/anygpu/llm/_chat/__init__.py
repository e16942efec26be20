"""Chats with tools, reasoning and schemas."""
