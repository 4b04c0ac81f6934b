//go:build unix

package filestore

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

func TestAFullDiskLosesNothingOnceThereIsRoom(t *testing.T) {
	folder := t.TempDir()
	d := fill(t, folder)
	var room syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &room))
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: room.Max}))
	for n := range 50_000 {
		d.use(n, a)
	}
	_, appending := d.sync()
	_, rewriting := d.sync()
	check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &room))
	file, err := os.Open(d.file.path)
	check(t, err)
	err = new(reading).resume(file, func(pin.Record) {})
	if check(t, errors.Join(err, file.Close())); appending == nil || rewriting == nil {
		t.Fatalf("the writes gave %v and %v", appending, rewriting)
	}
	_, err = d.sync()
	check(t, err)
	d.kill()
	if d, _, _ = openDisk(t, folder); d.Size() != 50_000 {
		t.Errorf("%v", d.ByMember())
	}
}

func TestAFolderThatCannotBeWrittenIsStillRead(t *testing.T) {
	folder := t.TempDir()
	fill(t, folder).kill()
	// Permissions do not stop root, but a link to nowhere does.
	lock := filepath.Join(folder, "sessions.pins.lock")
	check(t, errors.Join(os.Remove(lock), os.Symlink(filepath.Join(folder, "missing", "lock"), lock), os.Chmod(folder, 0o500)))
	t.Cleanup(func() { check(t, os.Chmod(folder, 0o700)) })
	if d, news, err := openDisk(t, folder); err == nil || d.Size() != 100 || len(news.Drains) != 1 {
		t.Errorf("%v, with %+v, %v", d.ByMember(), news, err)
	}
}
