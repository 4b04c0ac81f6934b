package filestore

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// fileImport is one group's reading of a file that is not its own. It goes on for as long as another process writes that.
type fileImport struct {
	file  *foundFile
	group *Group
	takes func(backend string) bool

	// info tells the file that has been read so far from one that has replaced it.
	info fs.FileInfo
	read reading
	// imported has each key's pin as it was last put into the table, and drains the file's drains as they were last merged.
	imported map[pin.Digest]pin.Record
	drains   map[string]fleet.Drain
	// complete is set once nothing more can come.
	complete, damaged bool
}

func newImport(file *foundFile, g *Group) *fileImport {
	return &fileImport{file: file, group: g, takes: g.filter(file), imported: map[pin.Digest]pin.Record{}}
}

// readImports puts the other files' pins into the table, and returns the store's drains with theirs.
func (f *Store) readImports(own pin.Local) (drains map[string]fleet.Drain, err error) {
	drains = map[string]fleet.Drain{}
	maps.Copy(drains, own.Drains)
	cleared, added := clearedNames(own), 0
	for _, in := range f.imports {
		if in.complete {
			continue
		}
		records, unread := in.readOn()
		err = errors.Join(err, unread)
		for _, r := range records {
			if backend := pin.StoodFor(r.Member.String()); backend != "" && in.takes(backend) && !cleared[backend] {
				in.importPin(f.table, r)
				added++
			}
		}
		changed := in.mergeDrains(drains, own)
		for _, address := range changed {
			f.edited[address] = true
		}
		// Writing the file afresh also puts it on the disk, which has to come before a leftover is removed.
		f.whole = f.whole && changed == nil && !in.complete
	}
	if added > 0 {
		f.table.Reorder()
	}
	return drains, err
}

// readOn returns the last record of each key that has been written since it was last called.
func (in *fileImport) readOn() (map[pin.Digest]pin.Record, error) {
	records := map[pin.Digest]pin.Record{}
	note := func(r pin.Record) { records[r.Digest] = r }
	isLeftover := in.file.owner == nil
	final := !isLeftover || in.group.folder.isAbandoned(in.file)
	err := in.resume(note)
	if errors.Is(err, errDamaged) {
		// The last frame of a file that is being written may merely be unfinished.
		in.damaged = final && isLeftover
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return records, fmt.Errorf("cannot read %s: %w", in.file.path, err)
	}
	in.complete = final
	if handover, err := os.Open(in.file.path + handoverSuffix); err == nil {
		_ = new(reading).resume(handover, note)
		_ = handover.Close()
	}
	return records, nil
}

func (in *fileImport) resume(visit func(pin.Record)) error {
	file, err := os.Open(in.file.path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !os.SameFile(info, in.info) {
		in.info, in.read.offset = info, 0
	}
	return in.read.resume(io.NewSectionReader(file, in.read.offset, math.MaxInt64-in.read.offset), visit)
}

// importPin gives a browser a pin of its site's own if another site counts it elsewhere.
func (in *fileImport) importPin(t *pin.Table, r pin.Record) {
	key := r.Digest
	if earlier, known := in.imported[key]; known {
		r.Digest, r.From = earlier.Digest, earlier.Member
	}
	taken := t.Import(r)
	if !taken && r.Digest == key && in.file.site != "" && len(in.group.Rings) > 1 {
		r.Digest = key.Within(pin.ScopeOf(in.file.site))
		taken = t.Import(r)
	}
	if taken && !in.complete {
		in.imported[key] = r
	}
}

// mergeDrains applies what has changed in the file since it was last called, and returns those addresses.
// What this process has ordered, or had before it opened the store, outranks the file.
func (in *fileImport) mergeDrains(drains map[string]fleet.Drain, own pin.Local) (changed []string) {
	before := in.drains
	in.drains = in.wantedDrains()
	if before == nil && own.Inherited {
		return nil
	}
	isAsBefore := func(address string) bool {
		return drains[address].Equal(before[address]) && !slices.Contains(own.Edited, address)
	}
	for address, drain := range in.drains {
		if !drain.Equal(before[address]) && isAsBefore(address) {
			drains[address] = drain
			changed = append(changed, address)
		}
	}
	for address := range before {
		if _, stays := in.drains[address]; !stays && isAsBefore(address) {
			delete(drains, address)
			changed = append(changed, address)
		}
	}
	return changed
}

// wantedDrains returns the file's drains and sightings that belong to the group.
func (in *fileImport) wantedDrains() map[string]fleet.Drain {
	wanted := map[string]fleet.Drain{}
	for address, drain := range in.read.drains {
		backend := address
		if s, isSighting := fleet.SightingAt(address, drain); isSighting {
			if in.file.site != "" {
				s.Site = in.file.site
			}
			s.PerSite = true
			address, drain = s.Entry()
			backend = s.Names[0]
		}
		if in.takes(backend) {
			wanted[address] = drain
		}
	}
	return wanted
}

// finishImports is called once the store's own file has all that was read. It returns what was wrong with the others.
func (f *Store) finishImports() (damage error) {
	f.imports = slices.DeleteFunc(f.imports, func(in *fileImport) bool {
		if in.damaged {
			damage = errors.Join(damage, damageReport(fmt.Errorf("cannot read %s: %w", in.file.path, errDamaged), in.file.path))
		}
		if in.complete && in.file.owner == nil {
			in.group.folder.release(in.file, in.damaged)
		}
		return in.complete
	})
	return damage
}
