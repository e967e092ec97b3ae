"""Reads chats, and writes them through the chat template with their targets marked."""
