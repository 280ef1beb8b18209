// Opens a drive's index for writing, whatever has become of it and of the purge log.
#ifndef KVFERRY_KVSTORE_DISK_RECOVERY_H
#define KVFERRY_KVSTORE_DISK_RECOVERY_H

#include "kvstore/disk/records.h"

// A damaged index is rebuilt from what is legible, or starts empty, and the log says which. Both
// files then have every purge rule that either had. Close `records` whatever is returned.
kvf_status recovery_open(struct records *records, const struct directory *directory);

#endif
