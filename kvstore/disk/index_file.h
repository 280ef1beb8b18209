// Reads an LMDB file without LMDB, which trusts every page: one wrong byte can make it fault, abort
// or loop. This trusts none, and maps nothing, so a bad sector is only an error.
#ifndef KVFERRY_KVSTORE_DISK_INDEX_FILE_H
#define KVFERRY_KVSTORE_DISK_INDEX_FILE_H

#include <lmdb.h>

#include "kvferry.h"

enum record_table {
    TABLE_RUNS,
    TABLE_SPACES,
    TABLE_PURGES,
    RECORD_TABLES
};

extern const char *const record_table_names[RECORD_TABLES];

struct index_walk {
    // Gets each record that sound pages lead to: purges, then namespaces, then runs. False says
    // that the record counts as damage.
    bool (*take)(void *context, enum record_table table, MDB_val key, MDB_val value);
    void *context;

    char damage[96];              // out: the first that was met, or ""
    bool may_lack[RECORD_TABLES]; // out: some of that table's records
};

// Damage is no failure. If there is none, LMDB can read and write the file safely.
kvf_status index_file_walk(int fd, struct index_walk *walk);

#endif
