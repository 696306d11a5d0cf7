#pragma once
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* Have the daemon carry out one call. False if it cannot be reached. Any thread may call. */
bool forward(const char *call, const uint64_t arguments[6], int *code);

/* Mark this process as using the driver until the descriptor is closed. -1 if there is no node. */
int hold_driver(void);

void close_idle_connections(void);
