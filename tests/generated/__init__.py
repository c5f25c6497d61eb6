"""Small random models, each in many spellings, that test reading and `auto` by running.

`designs` draws what a model computes, `spellings` lists the ways to write each of its
operations, `networks` joins the two into functions, and `properties` checks them.
"""
