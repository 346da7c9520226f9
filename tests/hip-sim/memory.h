// Device and pinned memory: poisoned when fresh, fenced, and never reused.
#pragma once

#include <cstddef>

// Stands for the host in place of a device's ordinal.
constexpr int PINNED = -1;

char* allocate(size_t bytes, int device);
void release(char* start, int device);
// The start of the live allocation of `device` that holds the whole range.
char* owner(const void* address, size_t bytes, int device);

struct Range { char *start, *end; };
// The live allocation that holds the address, or an empty range.
Range allocation_at(const void* address);
