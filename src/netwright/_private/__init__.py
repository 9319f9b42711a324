"""The private names of other libraries that netwright relies on: a module or folder for each one.

Nothing else in the source names one, and none is here that has a public way. A module wraps each
in a function or an alias, and lists it in `NAMES` as "package.module:Class.attribute". A name that
only instances have is listed by the class whose source sets it. A test looks every one up, so a
release that moves one fails there, by name.
"""
