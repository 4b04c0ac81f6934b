// Package filestore keeps the pins and drains of a ring, or of a group of rings, in one file, which one process at a time may write.
package filestore

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"time"

	"github.com/gofrs/flock"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

const (
	// Changes are written at every round, which is enough to outlast the process. Waiting
	// for the disk, and trying again after a failure, take longer and are done only so often.
	flushEvery = 500 * time.Millisecond
	// A file that has held nothing for so long is removed. By then any process that follows it has read its end.
	emptyLife = time.Minute
	// The file is written afresh once it holds twice as many records as there are pins, and this many more.
	spareRecords = 20_000
	// A frame's head takes about as long to read as this many records. It counts too, since each login may write a frame.
	recordsPerHead = 2
)

// Store appends changes to its file.
type Store struct {
	table  *pin.Table
	origin pin.Origin
	path   string
	lock   *flock.Flock
	// group is nil for a file that is opened by itself. imports has the other files that a group has yet to finish with.
	group   *Group
	imports []*fileImport

	// Until this process has the lock, it follows what the holder writes. followed is the file
	// that it has read so far, which stays open so that no later file can be taken for it.
	followed *os.File
	read     reading
	// edited has the addresses whose drains were changed here meanwhile.
	edited map[string]bool
	// loaded is set once the file has been read under the lock.
	loaded bool
	// damage is what is wrong with a file that has yet to be set aside.
	damage error
	// whole is set while the file holds every pin but for the table's changes.
	whole   bool
	records int64
	// unflushed is set while the disk may lack some of the file, and next is when it may be flushed again.
	unflushed bool
	next      time.Time
	// emptySince is zero while there is something to keep.
	emptySince time.Time
	latency    time.Duration
	failure    error
}

var unsafeInFileName = regexp.MustCompile(`[^a-z0-9_-]`)

const fileSuffix, lockSuffix, damagedSuffix = ".pins", ".lock", ".damaged"

func pathOf(ring, folder string) string {
	name := unsafeInFileName.ReplaceAllString(ring, "_")
	if sum := sha256.Sum256([]byte(ring)); name != ring || len(name) > 64 {
		name = fmt.Sprintf("%.64s.%x", name, sum[:8])
	}
	return filepath.Join(folder, name+fileSuffix)
}

// Open does no I/O.
func Open(t *pin.Table, ring, folder string) *Store { return openPath(t, pathOf(ring, folder)) }

func openPath(t *pin.Table, path string) *Store {
	return &Store{table: t, origin: t.NewOrigin(), edited: map[string]bool{}, path: path, lock: flock.New(path + lockSuffix)}
}

// Sync implements pin.Store.
func (f *Store) Sync(own pin.Local) (news pin.News, err error) {
	empty := f.table.Size() == 0 && len(own.Drains) == 0
	if f.unneeded(empty && !f.mustExist(), own.Running) {
		return pin.News{Drains: own.Drains, Idle: true}, f.release()
	}
	if !f.loaded {
		f.failure = f.load(own)
		own.Drains = f.mergeDrains(own)
		news.Drains = own.Drains
	}
	var unread error
	if len(f.imports) > 0 {
		own.Drains, unread = f.readImports(own)
		news.Drains = own.Drains
	}
	due := !time.Now().Before(f.next)
	if f.loaded && own.Running && (due || f.failure == nil) {
		news.Damage = f.setAside()
		f.failure = f.save(own, due)
		if due {
			f.next = time.Now().Add(flushEvery)
		}
		if f.failure == nil {
			news.Drains = own.Drains
			news.Damage = errors.Join(news.Damage, f.finishImports())
		}
	}
	news.Latency = f.latency
	return news, cmp.Or(f.failure, unread)
}

// mustExist holds for a group that has files to read in, or whose rings the next start must not take for another group's.
func (f *Store) mustExist() bool {
	return len(f.imports) > 0 || f.group.IsBySite() && len(f.group.folder.bySite) > 1
}

// unneeded reports whether there is no file, and no need of one. It removes a file that has long been empty.
func (f *Store) unneeded(empty, running bool) bool {
	switch {
	case !empty:
		f.emptySince = time.Time{}
		return false
	case !f.loaded:
		_, err := os.Stat(f.path)
		return errors.Is(err, fs.ErrNotExist)
	case f.emptySince.IsZero():
		f.emptySince = time.Now()
	}
	if !running || time.Since(f.emptySince) < emptyLife {
		return false
	}
	err := os.Remove(f.path)
	return err == nil || errors.Is(err, fs.ErrNotExist)
}

// release makes the store as it was when it was opened. The lock's file stays, since another process may have it open.
func (f *Store) release() error {
	f.stopFollowing()
	*f = Store{table: f.table, origin: f.origin, edited: map[string]bool{}, path: f.path, lock: f.lock, group: f.group}
	return f.lock.Close()
}

// Close implements pin.Store.
func (f *Store) Close(own pin.Local) (err error) {
	if own.Superseded && f.group.IsBySite() {
		return f.discard()
	}
	if !f.loaded && own.Running && f.table.Size()+int64(len(own.Drains)) > 0 {
		// The first pin may have come after the last round.
		_, _ = f.Sync(own)
		own.Drains = f.mergeDrains(own)
	}
	if f.loaded && own.Running {
		err = errors.Join(f.setAside(), f.save(own, true))
	}
	if own.Running && errors.Is(f.failure, errLocked) {
		err = f.handOver()
	}
	f.stopFollowing()
	return errors.Join(err, f.lock.Close())
}

// discard removes a group's file, which would hear of no further order, and so bring old drains back.
func (f *Store) discard() error {
	if f.loaded {
		_ = os.Remove(f.path)
	}
	return f.release()
}

// load reads the file even if it cannot be written, as in an upgrade, while the Caddy before this one still runs.
func (f *Store) load(own pin.Local) error {
	locked := false
	err := os.MkdirAll(filepath.Dir(f.path), 0o700)
	if err == nil {
		locked, err = f.lock.TryLock()
	}
	if err == nil && !locked {
		err = fmt.Errorf("%w %s; unless that is about to stop, give each Caddy its own folder, or share pins with store redis", errLocked, f.lock.Path())
	}
	untouched := f.table.Size() == 0 && f.records == 0 && !own.Inherited
	unread := f.follow(own)
	switch {
	case err != nil:
		return err
	case errors.Is(unread, errDamaged):
		f.damage = unread
	case unread != nil && !errors.Is(unread, fs.ErrNotExist):
		return unread
	}
	f.stopFollowing()
	f.loaded = true
	f.whole = unread == nil && untouched && len(f.edited)+len(own.Edited) == 0 && reflect.DeepEqual(f.read.owners, f.group.recorded())
	return nil
}

// follow takes in what has been written since it was last called.
func (f *Store) follow(own pin.Local) error {
	file, err := os.Open(f.path)
	if err != nil {
		return err
	}
	if !sameFile(file, f.followed) {
		f.read.offset = 0
	}
	f.stopFollowing()
	f.followed = file
	start, now, records := f.read.offset, f.table.Now(), f.records
	cleared := clearedNames(own)
	err = f.read.resume(io.NewSectionReader(file, start, math.MaxInt64-start), func(r pin.Record) {
		f.records++
		if !own.Inherited || !cleared[r.Member.String()] {
			f.table.Restore(r, f.origin, now)
		}
	})
	if start == 0 && f.records > records {
		f.table.Reorder()
	}
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", f.path, err)
	}
	return nil
}

func sameFile(a, b *os.File) bool {
	first, err := a.Stat()
	second, secondErr := b.Stat()
	return err == nil && secondErr == nil && os.SameFile(first, second)
}

func (f *Store) stopFollowing() {
	if f.followed != nil {
		_ = f.followed.Close()
		f.followed = nil
	}
}

// mergeDrains lets what this process knows outrank the file.
func (f *Store) mergeDrains(own pin.Local) map[string]fleet.Drain {
	for _, address := range own.Edited {
		f.edited[address] = true
	}
	if own.Inherited {
		return own.Drains
	}
	drains := map[string]fleet.Drain{}
	maps.Copy(drains, f.read.drains)
	for address := range f.edited {
		if drain, drained := own.Drains[address]; drained {
			drains[address] = drain
		} else {
			delete(drains, address)
		}
	}
	return drains
}

func (f *Store) setAside() error {
	damage := f.damage
	if damage == nil {
		return nil
	}
	f.damage = nil
	return errors.Join(damageReport(damage, f.path), os.Rename(f.path, f.path+damagedSuffix))
}

func damageReport(damage error, path string) error {
	return fmt.Errorf("%w; what comes before the damage is kept, and the file is set aside as %s", damage, path+damagedSuffix)
}

func (f *Store) save(own pin.Local, flush bool) (err error) {
	start := time.Now()
	tookOver := flush && f.takeOver(own)
	if f.whole && !tookOver && f.records < 2*f.table.Size()+spareRecords {
		err = f.append(own)
	} else {
		err = f.rewrite(own)
	}
	if err == nil && flush && f.unflushed {
		err = f.flush()
	}
	if err == nil && tookOver {
		err = os.Remove(f.path + handoverSuffix)
	}
	f.whole = err == nil
	f.latency = time.Since(start)
	return err
}

func (f *Store) append(own pin.Local) error {
	var records []pin.Record
	for i := range pin.Shards {
		records = append(records, f.table.Changes(i, false)...)
	}
	if len(records)+len(own.Edited) == 0 {
		return nil
	}
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	before, err := file.Stat()
	if err == nil {
		if len(own.Edited) > 0 {
			err = writeFrame(file, own.Drains, nil)
		}
		err = cmp.Or(err, f.write(file, records))
		if err != nil {
			// Half a frame would pass for damage at the next start.
			_ = os.Truncate(f.path, before.Size())
		}
	}
	f.unflushed = true
	return cmp.Or(err, file.Close())
}

func (f *Store) flush() error {
	file, err := os.OpenFile(f.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	f.unflushed = false
	return cmp.Or(file.Sync(), file.Close())
}

func (f *Store) write(file *os.File, records []pin.Record) error {
	for frame := range slices.Chunk(records, recordsPerFrame) {
		if err := writeFrame(file, nil, frame); err != nil {
			return err
		}
		f.records += int64(len(frame)) + recordsPerHead
	}
	return nil
}

// rewrite replaces the file only once the new one is whole.
func (f *Store) rewrite(own pin.Local) error {
	fresh := f.path + ".new"
	_ = os.Remove(fresh)
	file, err := os.OpenFile(fresh, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(fresh) }()
	f.records = 0
	_, err = fmt.Fprintf(file, "%s%d\n", fileMagic, fileVersion)
	if err == nil {
		err = writeFrameWith(file, frameHead{Drains: own.Drains, Owners: f.group.recorded()}, nil)
	}
	for i := 0; i < pin.Shards && err == nil; i++ {
		err = f.write(file, f.table.Changes(i, true))
	}
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err = os.Rename(fresh, f.path); err != nil {
		return err
	}
	// Until the folder is synced, a power cut can bring the old file back. Some systems cannot sync a folder.
	if folder, err := os.Open(filepath.Dir(f.path)); err == nil {
		_ = folder.Sync()
		_ = folder.Close()
	}
	return nil
}
