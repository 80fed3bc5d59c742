#!/bin/sh
slug=$(sh slugify.sh 'Hello Sandbox World')
if [ "$slug" != hello-sandbox-world ]; then
    echo "FAIL: expected hello-sandbox-world, got $slug"
    exit 1
fi
echo PASS
