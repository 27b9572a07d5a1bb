"""Small tasks that each need one ability, such as memory or credit over a long delay."""
