"""Pictures and clips, from files to pixels."""
