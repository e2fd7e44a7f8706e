//! The relay between a model of the kernel and a model of a utility, with no mount.
