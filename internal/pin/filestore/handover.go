package filestore

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// The lock goes to the process that first has something to keep. In an upgrade that may be the new Caddy,
// so the old one, when it stops, leaves the pins that only it has in a file beside the pin file.
const handoverSuffix = ".handover"

var errLocked = errors.New("another process holds")

func (f *Store) handOver() error {
	var records []pin.Record
	for i := range pin.Shards {
		records = append(records, f.table.Changes(i, false)...)
	}
	if len(records) == 0 {
		return nil
	}
	content := bytes.NewBufferString(fmt.Sprintf("%s%d\n", fileMagic, fileVersion))
	for frame := range slices.Chunk(records, recordsPerFrame) {
		if err := writeFrame(content, nil, frame); err != nil {
			return err
		}
	}
	return replaceFile(f.path+handoverSuffix, content.Bytes())
}

// replaceFile lets no reader see half of the content.
func replaceFile(path string, content []byte) error {
	fresh := path + ".new"
	err := os.WriteFile(fresh, content, 0o600)
	if err == nil {
		err = os.Rename(fresh, path)
	}
	_ = os.Remove(fresh)
	return err
}

// takeOver takes in the pins that another process has left, as far as they can be read, and reports whether there were any.
func (f *Store) takeOver(own pin.Local) bool {
	file, err := os.Open(f.path + handoverSuffix)
	if err != nil {
		return false
	}
	origin, now, cleared := f.table.NewOrigin(), f.table.Now(), clearedNames(own)
	_ = new(reading).resume(file, func(r pin.Record) {
		if !cleared[r.Member.String()] {
			f.table.Restore(r, origin, now)
		}
	})
	_ = file.Close()
	f.table.Reorder()
	return true
}

// clearedNames has the members whose pins an operator has dropped.
func clearedNames(own pin.Local) map[string]bool {
	cleared := map[string]bool{}
	for _, drain := range own.Drains {
		for _, name := range drain.Names {
			cleared[name] = drain.Cleared != 0
		}
	}
	return cleared
}
