"""Stand-ins for CANN's libraries: how they are built, and the runtime that they hold."""
