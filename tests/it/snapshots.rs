//! Holds the text of decisions, so that each change of one shows in a diff.
