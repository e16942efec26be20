"""Pictures in a chat: from a message's parts to the tokens of a prompt."""
