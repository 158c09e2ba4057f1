//! Data files, as the command reads them.
