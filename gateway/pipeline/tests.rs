//! The pipeline on a real store, with no door and no upstream.
