export default `lazy-${import.meta.env.VITE_VERSION}`;
