#!/bin/sh
# Stands in for `sync`: the machine's disk is the host's, which loses nothing by itself.
exec touch /tmp/.synced
